"""Recording a run's parameters: their values in its journal, and its overrides in the store."""

from collections.abc import Iterable

from teamster.journal.events import Notice, ParametersUsed
from teamster.journal.log import Journal
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.provenance.describing import describe_parameters, known_secrets
from teamster.store.last_overrides import note_overrides
from teamster.values.overrides import state
from teamster.values.redaction import Redactor, looks_secret


def record_parameters(context: PlanContext, targets: Iterable[str], journal: Journal) -> None:
    file = context.graph.file
    if state.values:
        redactor = Redactor(known_secrets(context.config.pools.values()))
        journal.write(ParametersUsed(values=describe_parameters(redactor)))
    if file is not None:
        if secret := [name for _, name in state.given if looks_secret(name.rpartition(".")[2])]:
            problem = (
                f"the parameter {secret[0]} looks secret, and the store keeps the values of --set and --params in "
                "clear text"
            )
            journal.write(Notice(text=f"{problem}. Pass a secret in an environment variable", level="warning"))
        note_overrides(context.store, file.name, state.overrides, list(targets))
