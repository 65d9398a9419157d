"""One driver's share of a detached run: load the pipeline, and build what is left."""

import pickle
from collections.abc import Callable

from teamster.display.text import a_few
from teamster.journal.events import Notice
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.pipeline.detach.carried import carry_over
from teamster.pipeline.detach.frozen import check_unchanged, thaw
from teamster.pipeline.detach.launch_file import Launch
from teamster.pipeline.plan.context import PlanContext
from teamster.pipeline.plan.selection import Selection
from teamster.pipeline.run.loop import run_on
from teamster.store.projects import leased_store
from teamster.tasks.cluster import client_of, cluster_for
from teamster.values import project


class DetachedBuild:
    """Owns the loaded pipeline. It runs in the main thread, and calls `on_planned` before any task is submitted."""

    def __init__(self, folder: RunFolder, launch: Launch, journal: Journal, on_planned: Callable[[], None]) -> None:
        self._folder, self._launch, self._journal, self._on_planned = folder, launch, journal, on_planned
        self.is_launching = False
        self._frozen = pickle.loads(launch.pipeline)
        self._graph = thaw(self._frozen)
        self._targets = [self._graph.targets[name] for name in launch.targets]

    def run(self, follows_another: bool) -> None:
        launch, self.is_launching = self._launch, not follows_another
        with project.unchanging():
            if differing := check_unchanged(self._frozen, self._graph, self._targets):
                names = a_few([f"`{name}`" for name in differing])
                text = (
                    f"the code of {names} has another fingerprint in the detached driver than where it was launched, "
                    "so a later run may build it again"
                )
                self._journal.write(Notice(text=text, level="warning"))
            with leased_store(launch.config) as store, cluster_for(launch.config) as cluster:
                client = client_of(cluster)
                client.join_run(self._folder, self._journal)
                if follows_another:  # only then is each earlier task either in the store or known to be running
                    client.wait_for_adopted_jobs()
                selection = Selection(self._targets, launch.labels, launch.first)
                run_on(client, self._graph, selection, store, launch.errors, observer=self)

    def before_planning(self, context: PlanContext) -> None:
        carry_over(self._folder, context, self._targets)

    def before_building(self) -> None:
        self._on_planned()
