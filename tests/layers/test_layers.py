"""No files of src/ import each other in a circle, and no group uses one above it: pytest tests/layers

A file imports another if a `use` or a `crate::` or `super::` path leads into it. Re-exports are not followed, so a
child that takes a name from its mod.rs imports that mod.rs. Test code is left out, and so are exported macros,
which can only be named through the crate root.
"""

import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
GROUPS = ["cli", "diagnosis", "simulator", "front_ends", "tools", "allocators", "device", "support"]

NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\br(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|pub\(in [^)]*\)""", re.DOTALL
)
TOKEN = re.compile(
    r"(?P<test>\#\[cfg\((?:all\()?test\b[^]]*\]\s*)?(?:pub(?:\(\w+\))? )?\bmod (?P<module>\w+) ?(?P<body>[{;])"
    r"|\buse (?P<tree>[\w:{}\s,*]+);"
    r"|(?<![\w$:])(?P<path>(?:crate|super)(?:::\w+)+)(?![\w:]*!)"
    r"|(?P<brace>[{}])"
)


def paths_in(tree):
    """The paths of `a::{b, c::{d, e as f}}`, as lists."""
    path, starts = [], [0]
    for token in re.findall(r"\w+|[{},]", re.sub(r"\bas \w+", "", tree) + ","):
        if token == "{":
            starts.append(len(path))
        elif token in ",}":
            if len(path) > starts[-1]:
                yield list(path)
            if token == "}":
                starts.pop()
            del path[starts[-1] :]
        else:
            path.append(token)


def absolute(path, module):
    if path[0] == "crate":
        return tuple(path[1:])
    climbs = path.count("super")
    return (*module[: len(module) - climbs], *(name for name in path[climbs:] if name != "self"))


def read(source):
    """Each module that has a file, with that file's name and the paths that it uses."""
    modules, waiting = {}, [((), source / "lib.rs")]
    while waiting:
        module, file = waiting.pop()
        # For each open brace: the inline module that it starts, if any, and whether that is test code.
        used, braces = set(), []
        for token in TOKEN.finditer(NOT_CODE.sub("", file.read_text())):
            here = (*module, *(name for name, _ in braces if name))
            if token["body"] == "{" or token["brace"] == "{":
                braces.append((token["module"], bool(token["test"])))
            elif token["brace"]:
                braces.pop()
            elif token["test"] or any(is_test for _, is_test in braces):
                continue
            elif token["module"]:
                stem = source.joinpath(*here, token["module"])
                waiting.append(
                    ((*here, token["module"]), stem / "mod.rs" if stem.is_dir() else stem.with_suffix(".rs"))
                )
            else:
                used.update(absolute(path, here) for path in paths_in(token["tree"] or token["path"]))
        modules[module] = (file.relative_to(source).as_posix(), used)
    return modules


def imports(source):
    modules = read(source)

    def file_of(path):
        return next(modules[path[:end]][0] for end in range(len(path), -1, -1) if path[:end] in modules)

    return {file: {file_of(path) for path in used} - {file} for file, used in modules.values()}


def circles(graph):
    found = []
    graph = {file: set(imported) for file, imported in graph.items()}
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append(" -> ".join(circle))
            graph[circle[0]].remove(circle[1])


def upward(graph):
    def depth(file):
        return -1 if file == "lib.rs" else GROUPS.index(file.split("/")[0])

    return [f"{file} -> {other}" for file in graph for other in sorted(graph[file]) if depth(other) < depth(file)]


def test_no_files_import_each_other_in_a_circle():
    assert circles(imports(SOURCE)) == []


def test_no_group_uses_one_above_it():
    assert upward(imports(SOURCE)) == []


def test_a_wrapper_cannot_forget_a_method():
    texts = {file: file.read_text() for file in SOURCE.rglob("*.rs")}
    wrappers = [file for file, text in texts.items() if re.search(r"forward(_allocator)?! \{", text)]
    assert wrappers and [file for file in wrappers if "#[deny(clippy::missing_trait_methods)]" not in texts[file]] == []


@pytest.mark.parametrize(
    ("code", "has_circle", "goes_up"),
    [
        ("use super::Shared;", True, False),
        ("use crate::{support::units, device::{self, other as it}};", True, False),
        ("fn f() { let _ = '{'; crate::device::g() }", True, False),
        ("mod inline { use super::super::Shared; }", True, False),
        ("use crate::tools::Tool;", False, True),
        ("use crate::Exported;", False, True),
        ("fn f() { crate::exported!() }", False, False),
        ("mod inline { use super::Own; }", False, False),
        ('// use super::Shared;\nconst A: &str = "use crate::tools::Tool;";', False, False),
        ("#[cfg(test)]\nmod tests { fn f() {} use crate::tools::Tool; }", False, False),
    ],
)
def test_planted_imports_are_told_apart(tmp_path, code, has_circle, goes_up):
    files = {"lib.rs": "mod device; mod tools; mod support;", "tools/mod.rs": "", "support/mod.rs": ""}
    files |= {"device/mod.rs": "mod child;\npub use child::Own;", "device/child.rs": code}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    graph = imports(tmp_path)
    assert (bool(circles(graph)), bool(upward(graph))) == (has_circle, goes_up)


if __name__ == "__main__":
    print(*circles(imports(SOURCE)), *upward(imports(SOURCE)), sep="\n")
