"""A watch without a server."""

from ckptflow.pipeline.job import find_cache_dir
from ckptflow.watch import tick
from ckptflow.watch.definition import make_watch


class Watcher:
    """Only the marks pass from one tick to the next."""

    def __init__(self, *sources, destination="/out/{name}/{revision}", recipe=(), **options):
        recipes = [{"destination": destination, **dict(recipe)}]
        self.watch = make_watch("test", [*map(str, sources)], recipes, **{"settle": 0} | options)
        first = tick.Tick(self.watch, set(), find_cache_dir())
        first.begin()
        self.marks, self.findings, self.keys = first.marks, first.findings, set()

    def tick(self, busy=()):
        """The destinations of the jobs that it starts."""
        self.jobs, self.names = [], []

        def submit(recipe, key, name):
            if key not in self.keys:
                self.jobs.append(recipe)
                self.names.append(name)
            self.keys.add(key)
            return key

        look = tick.Tick(self.watch, self.marks, find_cache_dir(), submit, lambda: busy)
        look.run()
        self.marks, self.findings = look.marks, look.findings
        return [recipe.destination for recipe in self.jobs]

    def said(self, status):
        return " ".join(f"{found.source}: {found.detail}" for found in self.findings if found.status == status)
