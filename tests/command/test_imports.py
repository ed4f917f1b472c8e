"""import-linter finds circles among siblings. This also finds those through a package's __init__."""

from graphlib import TopologicalSorter

import grimp


def test_the_modules_can_be_put_in_order():
    graph = grimp.build_graph("kvrouter", "kvrouter_policies", "kvrouter_loadtest", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A circle raises CycleError, which names its modules.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("kvrouter.errors") < order.index("kvrouter.cli")
