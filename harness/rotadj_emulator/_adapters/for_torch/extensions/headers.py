"""Shorter forms of torch's umbrella headers, which take most of a compile.

They hold torch's own declarations, but only of the operators that a source names, with every
overload of each. What is left out can then only make the compile fail, and torch's own headers
are used instead. They are also used at once for any source that could tell the two apart.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rotadj_emulator._adapters.for_torch.backend import INCLUDE

FRONT_END = INCLUDE / "torch/csrc/api/include"

UMBRELLAS = "torch/extension.h", "torch/torch.h", "torch/all.h", "torch/types.h", "ATen/ATen.h"
_ALWAYS = """ATen/core/Tensor.h ATen/core/Generator.h ATen/core/Reduction.h ATen/core/Formatting.h
    ATen/core/LegacyTypeDispatch.h ATen/core/grad_mode.h ATen/TracerMode.h ATen/Dispatch.h
    ATen/TensorOperators.h ATen/Functions.h cfloat climits cmath iostream"""
_ON_MENTION = {
    # The headers that the umbrellas would have brought for these words.
    r"TORCH_LIBRARY\w*|Library|Dispatcher": "torch/library.h",
    r"autograd": "torch/csrc/autograd/custom_function.h",
    r"indexing": "ATen/TensorIndexing.h",
    r"TensorArg|check[A-Z]\w+": "ATen/TensorUtils.h",
    r"device_of|\w*DeviceGuard": "ATen/DeviceGuard.h",
    r"NoGradGuard|AutoGradMode": "torch/utils.h",
    r"InferenceMode": "c10/core/InferenceMode.h",
    r"DimVector": "ATen/DimVector.h",
    r"Context|globalContext": "ATen/Context.h",
    r"TORCH_VERSION\w*": "torch/version.h",
    r"chrono": "chrono",
    r"map": "map",
    r"set": "set",
    r"setw|setprecision": "iomanip",
}
_BINDINGS = re.compile(r"py|pybind11|PYBIND11_\w+|_?Py[A-Z_]\w+")
_SETTLED = re.compile(
    # After `at::` and its like: types and constants, which nothing overloads, and these others.
    r"k?[A-Z]\w*|\w+_t|check[A-Z]\w+|cuda|autograd|indexing|optional|nullopt|make_optional|dtype"
    r"|device|layout|requires_grad|memory_format|device_of|complex|irange|str|toString|ceil_div"
    r"|acc_type|opmath_type|elementSize|is\w+Type|wrap_pybind_function|maybe_wrap_dim"
)
_SPACE = r"\b(?:torch|at|c10)\b"
_QUALIFIED = re.compile(rf"{_SPACE}\s*::\s*(\w*)")
_OPENED = re.compile(rf"\bnamespace\s+(?:\w+\s*=\s*)?(?:::\s*)?{_SPACE}(?!::indexing|::autograd)")
_UNSEEN = re.compile(rf"__has_include|#\s*include\s+\w|#\s*include_next|{_SPACE}\s*##|\\\n\w")
_INCLUDED = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"].*', re.M)
_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//[^\n]*|/\*.*?\*/""", re.S)
_FACTORY = re.compile(r"^inline at::Tensor (\w+)\(.*?^}\n", re.M | re.S)
_MADE = """inline at::Tensor with_gradient(at::Tensor made, bool requires_grad) {
  if (requires_grad) made.set_requires_grad(true);
  return made;
}
"""
"""C++ for all that `autograd::make_variable` does to a new tensor, whose own header is long."""


def text_of(source: Path, folders: Sequence[Path]) -> str:
    """A source and the user's own headers that it may include, without their comments."""
    texts, waiting = dict[Path, str](), [source]
    while waiting:
        if (file := waiting.pop().resolve()) not in texts:
            text = file.read_text(errors="replace")
            texts[file] = _COMMENT.sub(lambda found: found[1] or " ", text)
            for name in _INCLUDED.findall(texts[file]):
                places = (folder / name for folder in (file.parent, *folders))
                waiting += [e for e in places if e.is_file() and INCLUDE not in e.parents]
    return "\n".join(texts.values())


def shorten(text: str, folder: Path, macros: Callable[[str, bool], set[str]]) -> bool:
    """Write the short headers for a source's text into a folder. False if they are in doubt.

    `macros(text, is_short)` gives the definitions that some text ends with, under either kind.
    """
    included, words = _INCLUDED.findall(text), set(re.findall(r"\w+", _INCLUDED.sub("", text)))
    names = set(_QUALIFIED.findall(text))
    known = {*UMBRELLAS, "torch/library.h", "torch/cuda.h", "torch/version.h"}
    is_unknown = any(name.startswith("torch/") and name not in known for name in included)
    is_settled = all(_SETTLED.fullmatch(name) or _operator(name) for name in names)
    if is_unknown or not is_settled or _OPENED.search(text) or _UNSEEN.search(text):
        return False
    if re.search(r"(?:\.|->)\s*index(?:_put_)?\s*\(", text):
        words.add("indexing")
    for name, content in _headers(words, names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#pragma once\n#pragma GCC system_header\n{content}")
    if not (tested := _tested_macros(text)):
        return True
    opening = including(name for name in included if name in UMBRELLAS)
    differing = macros(opening, True) ^ macros(opening, False)
    return tested.isdisjoint(re.findall(r"^#define (\w+)", "\n".join(differing), re.M))


def _tested_macros(text: str) -> set[str]:
    """The names that a condition of the preprocessor may depend on, but for the compiler's own."""
    text = text.replace("\\\n", " ")
    definitions = re.findall(r"^\s*#\s*define\s+(\w+)(.*)", text, re.M)
    lines, tested = re.findall(r"^\s*#\s*(?:el)?if\w*(.*)", text, re.M), set[str]()
    while new := set(re.findall(r"\b[A-Za-z_]\w*", " ".join(lines))) - tested:
        tested |= new
        lines = [body for name, body in definitions if name in new]
    return {name for name in tested if not name.startswith(("__CUDA_ARCH", "__CUDACC", "defined"))}


def _operator(word: str) -> str | None:
    """The name of the header that declares all of this operator, if it is one."""
    stems = word, re.sub(r"(?:_symint)?(?:_outf?|_)?$", "", word, count=1)
    return next((stem for stem in stems if (INCLUDE / f"ATen/ops/{stem}.h").is_file()), None)


def including(names: Iterable[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in names)


def _without_includes(path: Path) -> str:
    return _INCLUDED.sub(lambda found: found[0] * found[1].endswith("_ops.h"), path.read_text())


def _headers(words: set[str], qualified: set[str]) -> Iterator[tuple[str, str]]:
    """The name and the text of each short header, for a source that has these words."""
    # A variable that is called `tensor` is common, and the function's headers are long.
    words = words - ({"tensor"} - qualified)
    operators = sorted({"empty_like", *filter(None, map(_operator, words))})
    for name in set(operators) - {"tensor", "from_blob", "scalar_tensor"}:
        own = _without_includes(INCLUDE / f"ATen/ops/{name}.h")
        yield f"ATen/ops/{name}.h", including(_ALWAYS.split()[:3]) + own
    yield "ATen/Functions.h", including([f"ATen/ops/{name}.h" for name in operators])
    mentioned = [h for key, h in _ON_MENTION.items() if any(re.fullmatch(key, w) for w in words)]
    of_torch = [name for name in mentioned if name.startswith("torch/")]
    others = [name for name in mentioned if name not in of_torch]
    yield "ATen/ATen.h", including([*_ALWAYS.split(), *others])
    generated = (INCLUDE / "torch/csrc/autograd/generated/variable_factories.h").read_text()
    factories = "".join(found[0] for found in _FACTORY.finditer(generated) if found[1] in words)
    factories = factories.replace("autograd::make_variable(", "with_gradient(")
    containers = ["torch/detail/TensorDataContainer.h"] * ("tensor" in words)
    own = f"namespace torch {{\nusing Deleter = std::function<void(void*)>;\n{_MADE}{factories}}}\n"
    after = _without_includes(FRONT_END / "torch/types.h") + including(of_torch)
    yield "torch/types.h", including(["ATen/ATen.h", *containers]) + own + after
    yield "torch/all.h", including(["torch/types.h", "torch/cuda.h"])
    # Python's own header brings these two, and with them the overloads of `abs` and its like.
    bindings = ["torch/csrc/Exceptions.h"] * any(map(_BINDINGS.fullmatch, words))
    yield "torch/extension.h", including(["torch/all.h", "math.h", "stdlib.h", *bindings])
