import grimp


def test_the_tui_imports_at_most_25_modules_of_the_core():
    graph = grimp.build_graph("pbench", "pbench_tui", cache_dir=None)
    own = graph.find_descendants("pbench_tui")
    core = {imported for module in own for imported in graph.find_modules_directly_imported_by(module)} - own
    assert "pbench.runs.run" in core
    assert len(core - {"pbench_tui"}) <= 25, sorted(core)
