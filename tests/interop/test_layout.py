"""The boundaries that docs/architecture.md describes, and that the compiler does not check."""

import graphlib
import re
import tomllib

import pytest

from harness import ROOT

CRATES = ["core", "audit", "client", "gateway", "analysis", "probe", "fuzzer", "."]


def test_the_core_depends_on_no_io_crate():
    packages = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
    reached, waiting = set(), ["reachgate-core"]
    while waiting:
        name = waiting.pop()
        if name not in reached:
            reached.add(name)
            for package in (package for package in packages if package["name"] == name):
                waiting += [needed.split()[0] for needed in package.get("dependencies", [])]
    assert "cedar-policy" in reached
    assert not reached & {"tokio", "hyper", "rustls", "redis", "mio", "socket2"}


@pytest.mark.parametrize("crate", CRATES)
def test_no_top_level_modules_form_a_cycle(crate):
    source = ROOT / crate / "src"
    modules = {path.stem for path in source.iterdir()} - {"lib", "main"}
    root = (source / ("main.rs" if crate == "." else "lib.rs")).read_text()
    module_of = {module: module for module in modules}
    for module, names in re.findall(r"use (?:self::)?(\w+)::([^;]*);", root):
        if module in modules:
            module_of |= dict.fromkeys(re.findall(r"\w+", names), module)

    imports = {module: set() for module in modules}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        if parts[0] not in modules or parts[-1] in ("tests", "testing"):
            continue
        code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
        to_root = "super::" * (len(parts) - (parts[-1] == "mod"))
        for used in re.findall(rf"(?<![:\w])(?:crate::|{to_root})(\{{[^;]*\}}|\w+)", code):
            names = re.findall(r"\w+", used)
            imports[parts[0]] |= {module_of[name] for name in names if name in module_of}

    graph = {module: used - {module} for module, used in imports.items()}
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()
