"""Recording a run's parameters: their values in its journal, and its overrides in the store."""

from collections.abc import Iterable

from teamster.journal.events import Notice, ParametersUsed
from teamster.journal.log import Journal
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.provenance.describing import Describer, known_secrets
from teamster.store.last_overrides import note_overrides
from teamster.store.records import storable
from teamster.values.overrides import state
from teamster.values.redaction import Redactor, looks_secret

_MAX_RECORDED = 1000


def record_parameters(context: PlanContext, targets: Iterable[str], journal: Journal) -> None:
    file = context.graph.file
    if values := list(state.values.items())[:_MAX_RECORDED]:
        describer = Describer(Redactor(known_secrets(context.config.pools.values())))
        journal.write(ParametersUsed(values={storable(name): describer.text(value, name) for name, value in values}))
    if file is not None:
        if secret := [name for _, name in state.given if looks_secret(name.rpartition(".")[2])]:
            problem = (
                f"the parameter {secret[0]} looks secret, and the store keeps the values of --set and --params in "
                "clear text"
            )
            journal.write(Notice(text=f"{problem}. Pass a secret in an environment variable", level="warning"))
        note_overrides(context.store, file.name, state.overrides, list(targets))
