"""Recording a run's parameters: their values in its journal, and its overrides in the store."""

from collections.abc import Iterable

from teamster.journal.events import ParametersUsed
from teamster.journal.log import Journal
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.provenance.describing import Describer, known_secrets
from teamster.store.last_overrides import note_overrides
from teamster.store.records import storable
from teamster.values.overrides import state
from teamster.values.redaction import Redactor

_MAX_RECORDED = 1000


def record_parameters(context: PlanContext, targets: Iterable[str], journal: Journal) -> None:
    file = context.graph.file
    if values := list(state.values.items())[:_MAX_RECORDED]:
        describer = Describer(Redactor(known_secrets(context.config.pools.values())))
        journal.write(ParametersUsed(values={storable(name): describer.text(value, name) for name, value in values}))
    if file is not None:
        note_overrides(context.store, file.name, state.overrides, list(targets))
