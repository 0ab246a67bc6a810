"""The ctypes declarations agree with the generated headers."""

import ctypes
import subprocess

from cudapool import _library

STRUCTURES = {
    _library.Gauge: "cudapool_gauge",
    _library.SizedGauge: "cudapool_sized_gauge",
    _library.Stats: "cudapool_stats",
    _library.ScopeFigures: "cudapool_internal_scope_report",
    _library.Settings: "cudapool_internal_settings",
}
# A type's shape is its size, negative for floating point, and 0 for void.
PRELUDE = """
#include <type_traits>
#include "cudapool_internal.h"
template <class T> constexpr int shape = std::is_floating_point_v<T> ? -int(sizeof(T)) : int(sizeof(T));
template <> constexpr int shape<void> = 0;
template <int...> struct Shapes;
template <class R, class... A> Shapes<shape<R>, shape<A>...>* shapes_of(R (*)(A...));
"""


def shape(kind):
    return 0 if kind is None else ctypes.sizeof(kind) * (-1 if kind is ctypes.c_double else 1)


def test_every_structure_and_function_has_the_shape_that_the_compiler_sees():
    declared = {kind for kind in vars(_library).values() if isinstance(kind, type(ctypes.Structure))}
    assert declared == set(STRUCTURES)
    claims = []
    for structure, name in STRUCTURES.items():
        claims.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        for field, kind in structure._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(structure, field).offset}")
            claims.append(f"shape<decltype({name}::{field})> == {shape(kind)}")
    for name, kinds in _library._SIGNATURES.items():
        claims.append(f"std::is_same_v<decltype(shapes_of({name})), Shapes<{str([*map(shape, kinds)])[1:-1]}>*>")
    source = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{_library.NATIVE_DIR}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
