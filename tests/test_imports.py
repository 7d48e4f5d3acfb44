"""No module of the package leads back to itself, even by an import that is late or only for types."""

from graphlib import TopologicalSorter

import grimp


def test_the_package_has_no_import_cycle():
    graph = grimp.build_graph("corpusmill", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "corpusmill.matching.set_aside" in imports["corpusmill.steps"]  # which is only for types
    TopologicalSorter(imports).prepare()  # Its error lists the modules of a cycle.
