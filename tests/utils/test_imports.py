"""The package's modules can be read in an order."""

import grimp


def test_no_two_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("glisk", cache_dir=None)
    imports = {
        (module, other)
        for module in graph.modules
        for other in graph.find_modules_directly_imported_by(module)
    }
    assert len(imports) > 1000
    assert sorted(pair for pair in imports if pair[::-1] in imports) == []
