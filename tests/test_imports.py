import graphlib

import grimp


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("fastvehicle", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "fastvehicle.cli.main" in graphlib.TopologicalSorter(imports).static_order()
