"""The table that `teamster run --dry-run` prints."""

from teamster.display.text import first_line
from teamster.pipeline.explain import Explanation, overview

_WIDEST_NAME = 32
_MAX_ROWS_UP_TO_DATE = 50


def dry_run_table(explanations: list[Explanation]) -> str:
    """For each target, how many branches would be built and why, or what that depends on."""
    outdated, ending = overview(explanations)
    if not outdated and not any(each.skipped or each.incomplete or each.changed_since for each in explanations):
        return ending
    if len(explanations) - len(outdated) > _MAX_ROWS_UP_TO_DATE:
        explanations = [each for each in explanations if each.state != "current"]
    rows = [("target", "to build", ["why"]), *((each.name, _amount(each), _why(each)) for each in explanations)]
    name_width = min(max(len(name) for name, _, _ in rows), _WIDEST_NAME)
    amount_width = max(len(amount) for _, amount, _ in rows)
    lines = []
    for name, amount, sentences in rows:
        first, *rest = map(first_line, sentences or [""])
        lines.append(f"{name:<{name_width}}  {amount:<{amount_width}}  {first}")
        lines += [" " * (name_width + amount_width + 4) + line for line in rest]
    return "\n".join([*lines, "", ending])


def _amount(explanation: Explanation) -> str:
    total = explanation.branches
    sure = explanation.outdated_branches + explanation.certain_branches
    possible = explanation.waiting_branches - explanation.certain_branches
    if total is None:
        if explanation.more_branches:
            return "?"
        return {"current": "0", "waiting": "up to 1"}.get(explanation.state, "1")
    if not possible:
        amount = f"{sure:,} of {total:,}"
    elif sure:
        amount = f"{sure:,} to {sure + possible:,} of {total:,}"
    else:
        amount = f"up to {possible:,} of {total:,}"
    if not explanation.more_branches:
        return amount
    return f"{amount}, and ?" if sure or possible else "?"


def _why(explanation: Explanation) -> list[str]:
    reasons = ["up to date"] if explanation.state == "current" else explanation.reasons
    return [*reasons, *explanation.skipped, *explanation.incomplete, *explanation.changed_since]
