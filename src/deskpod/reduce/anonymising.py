"""What in a program may be its owner's, and edits that take it out.

Every name, string and constant counts as a secret unless it is known to be JAX's, XLA's or deskpod's own.

`edit_search` runs these passes after those of `shrinking`, and `reduction` lists what had to stay.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator

from deskpod.programs import stablehlo
from deskpod.record.programs import FLAG
from deskpod.reduce.case import Case
from deskpod.reduce.shrinking import Edit, Pass

_OURS = r"[a-z]|[nf]\d+"
_PUBLIC_SYMBOL = re.compile(
    rf"@(main|mesh(_\d+)?|empty_mesh|maximal_mesh_\d+|transform_\d+|xla\.sdy\.\w+[.\d]*|{_OURS})"
)
_PUBLIC_STRING = re.compile(
    rf"""|{_OURS}|public|private|nested|default|auto|device|(un)?pinned_host|host|dense|sparse(core)?|true|false|\d
    |Sharding|SPMD(FullToShard|ShardToFull)Shape|tpu_custom_call|annotate_device_placement|MoveTo(Host|Device)
    |LayoutConstraint|AllocateBuffer|Pin|Unpin|ApproxTopK|TopK|Eigh|Qr|LuDecomposition|X64(Combine|SplitLow|SplitHigh)
    |ProductOfElementaryHouseholderReflectors|CustomSPMDPartitioning|mosaic_gpu(_v2)?|__gpu\$xla\.gpu\.triton
    |xla_(ffi_)?(partitioned_)?python_[cg]pu_callback|(lapack|blas|cusolver|cublas|cu)_[a-z0-9_]+_ffi|__cudnn\$\w+
    |mhlo\.(topk|erf|tan)|chlo\.\w+|xla\.sdy\.\w+|xla_megascale_runtime|_undef
    |\{{([-\d\s,{{}}\[\]()<=:TS]|replicated|maximal|manual|devices?|unknown|unreduced|last_tile_dims?(_replicate)?)*\}}""",
    re.VERBOSE,
)
_PUBLIC_KEY = re.compile(r"_xla_(host_transfer_\w+|compute_type|buffer_placement)|xla\.sdy\.\w+")
_PUBLIC_NUMBER = re.compile(r"true|false|-?[012](\.0+e\+00)?|0x(7F|FF)[8CF][08]0*|0x[7F][CE]00")  # with inf and NaN
_LITERAL = re.compile(r"dense(?:_resource)?<(.*)> : (\w+<(?:\d+x)*(.+)>)|(\S+) : (\w+)")
_FLOAT = re.compile(r"(?<![\w.])-?\d+\.\d+(?:[eE][-+]?\d+)?")
_INTEGER = re.compile(r"(?<![\w.+-])-?\d+(?![\w.])")
_QUOTE = "\\22"  # within a string
_FREE_FORM = ("mhlo.frontend_attributes", "composite_attributes", "mhlo.backend_config", "backend_config")


def _texts(case: Case) -> Iterator[tuple[dict[str, str], str]]:
    """Where each attribute is, apart from the values of constants."""
    for attributes in case.dictionaries():
        yield from ((attributes, name) for name, text in attributes.items() if not text.startswith("dense"))


def _rewrite(case: Case, change: Callable[[str], str]) -> None:
    for attributes, name in list(_texts(case)):
        attributes[name] = change(attributes[name])


def _words_of(literal: str) -> list[str]:
    """A string itself or, where it is a kernel's configuration in JSON, the strings among its values."""
    content = literal[1:-1]
    if content.startswith("{mesh["):  # a sharding as HLO writes it
        return re.findall(r"'([^']*)'", content)
    if re.match(r"(\{\w+ = )?#sdy[.<]", content):  # one of Shardy's attributes, as it passes through HLO
        meshes = re.findall(r"(?:@|(?=\w+ = #sdy\.mesh)\b)(\w+)", content)
        if all(_PUBLIC_SYMBOL.fullmatch(f"@{mesh}") for mesh in meshes):
            return content.split(_QUOTE)[1::2]
    if stablehlo.KERNEL not in content:
        return [content]
    pieces = content.split(_QUOTE)
    values = [
        text for text, after in zip(pieces[1::2], pieces[2::2], strict=False) if not after.lstrip().startswith(":")
    ]
    return [value for value in values if value != stablehlo.KERNEL]


def _symbols(case: Case) -> list[str]:
    symbols = (operation.symbol for operation in case.module.walk() if "sym_name" in operation.attributes)
    return [symbol for symbol in dict.fromkeys(symbols) if not _PUBLIC_SYMBOL.fullmatch(symbol)]


def _strings(case: Case) -> list[str]:
    texts = dict.fromkeys(attributes[name] for attributes, name in _texts(case) if name != "sym_name")
    words = (word for text in texts for literal in stablehlo.STRING.findall(text) for word in _words_of(literal))
    return [word for word in dict.fromkeys(words) if not _PUBLIC_STRING.fullmatch(word)]


def _with_keys(text: str, change: Callable[[str], str]) -> str:
    """An attribute whose keys are changed, however deep its dictionaries and lists go."""
    if text.startswith("{"):
        entries = stablehlo.parse_attributes(text[1:-1]).items()
        return stablehlo.attributes_text({change(key): _with_keys(value, change) for key, value in entries})
    if text.startswith("[") and "{" in text:
        return f"[{', '.join(_with_keys(item, change) for item in stablehlo.split_list(text[1:-1]))}]"
    return text


def _keys(case: Case) -> list[str]:
    """Lists the keys of those dictionaries whose keys a program's author may choose."""
    keys: list[str] = []

    def note(key: str) -> str:
        keys.append(key)
        return key

    for attributes, name in _texts(case):
        if name in _FREE_FORM:
            _with_keys(attributes[name], note)
    return [key for key in dict.fromkeys(keys) if not _PUBLIC_KEY.fullmatch(key) and not re.fullmatch(_OURS, key)]


def _constants(case: Case) -> list[tuple[dict[str, str], re.Match[str]]]:
    constants = (operation.attributes for operation in case.module.walk() if operation.name.endswith(".constant"))
    literals = ((attributes, _LITERAL.fullmatch(attributes.get("value", ""))) for attributes in constants)
    return [
        (attributes, literal)
        for attributes, literal in literals
        if literal and not all(map(_PUBLIC_NUMBER.fullmatch, (literal[1] or literal[4] or "0").strip("()").split(",")))
    ]


def _floats(case: Case) -> list[str]:
    """Lists the floats among operations' attributes, such as an epsilon."""
    texts = dict.fromkeys(attributes[name] for attributes, name in _texts(case) if name != "value")
    numbers = (number for text in texts for number in _FLOAT.findall(stablehlo.STRING.sub("", text)))
    return [number for number in dict.fromkeys(numbers) if not _PUBLIC_NUMBER.fullmatch(number)]


def _integers(case: Case) -> list[str]:
    """Lists the integers in those attributes whose content a program's author may choose."""
    texts = (stablehlo.STRING.sub("", attributes[name]) for attributes, name in _texts(case) if name in _FREE_FORM)
    numbers = (number for text in texts for number in _INTEGER.findall(text))
    return [number for number in dict.fromkeys(numbers) if not _PUBLIC_NUMBER.fullmatch(number)]


def _flags(case: Case) -> list[tuple[str, str]]:
    return [(name, flag) for name, flags in case.settings.variables.items() for flag in FLAG.findall(flags)]


def find(case: Case) -> list[str]:
    """Lists, in words, each secret that is still in the program."""
    return [
        *(f"the name {symbol}" for symbol in _symbols(case)),
        *(f'the text "{string}"' for string in _strings(case)),
        *(f"the key {key}" for key in _keys(case)),
        *(f"the constant {literal[0]}" for _, literal in _constants(case)),
        *(f"the number {number}" for number in (*_floats(case), *_integers(case))),
        *(f"the flag {flag}" for _, flag in _flags(case)),
        *(f"the compiler option {name}={value}" for name, value in case.settings.options.items()),
    ]


def names(case: Case) -> list[str]:
    """Lists the program's names that a compiler's message may quote."""
    return [*(symbol.strip('@"') for symbol in _symbols(case)), *_strings(case)]


def _fresh_names(case: Case, prefix: str, first: str = "") -> Iterator[str]:
    taken = set(re.findall(r"\w+", " ".join(dict.fromkeys(attributes[name] for attributes, name in _texts(case)))))
    return (name for name in itertools.chain(first, (f"{prefix}{n}" for n in itertools.count())) if name not in taken)


def rename(case: Case) -> Iterator[Edit]:
    """Functions, meshes, axes, kernels and every other string. A name changes everywhere at once."""
    symbols, strings = _fresh_names(case, "f"), _fresh_names(case, "n", "xyzwabcd")

    def rename_symbol(old: str) -> None:
        new = next(symbols)
        for operation in case.module.walk():
            if "sym_name" in operation.attributes and operation.symbol == old:
                operation.attributes["sym_name"] = f'"{new}"'
        _rewrite(
            case,
            lambda text: (
                stablehlo.SYMBOL.sub(lambda s: f"@{new}" if s[0] == old else s[0], text) if old in text else text
            ),
        )

    def replace(old: str) -> None:
        new = next(strings)
        for attributes, name in list(_texts(case)):
            if old in attributes[name] and name != "sym_name":
                text = stablehlo.STRING.sub(
                    lambda string: f'"{new}"' if string[0][1:-1] == old else string[0], attributes[name]
                )
                for quote in (_QUOTE, "'"):
                    text = text.replace(quote + old + quote, quote + new + quote)
                attributes[name] = text

    def rename_key(old: str) -> None:
        new = next(strings)
        for attributes, name in list(_texts(case)):
            if name in _FREE_FORM:
                attributes[name] = _with_keys(attributes[name], lambda key: new if key == old else key)

    yield from (functools.partial(rename_symbol, symbol) for symbol in _symbols(case))
    yield from (functools.partial(replace, string) for string in _strings(case))
    yield from (functools.partial(rename_key, key) for key in _keys(case))


def _set_numbers(case: Case, number: int) -> Iterator[Edit]:
    def set_constant(attributes: dict[str, str], literal: re.Match[str]) -> None:
        element = literal[3] or literal[5]
        value = f"{number:.6e}" if re.search(r"f\d", element) else str(number)
        if element == "i1":
            value = "true" if number else "false"
        value = f"({value},{value})" if element.startswith("complex") else value
        attributes["value"] = f"dense<{value}> : {literal[2]}" if literal[2] else f"{value} : {element}"

    def set_float(old: str) -> None:
        _rewrite(case, lambda text: _FLOAT.sub(lambda found: f"{number:.6e}" if found[0] == old else found[0], text))

    def set_integer(old: str) -> None:
        pattern = f"{stablehlo.STRING.pattern}|{_INTEGER.pattern}"
        for attributes, name in list(_texts(case)):
            if name in _FREE_FORM:
                attributes[name] = re.sub(
                    pattern, lambda found: str(number) if found[0] == old else found[0], attributes[name]
                )

    yield from (functools.partial(set_integer, integer) for integer in _integers(case))
    yield from (functools.partial(set_constant, *constant) for constant in _constants(case))
    yield from (functools.partial(set_float, number) for number in _floats(case))


def numbers_to_two(case: Case) -> Iterator[Edit]:
    """Sets constants to two. That comes first, since the compiler simplifies away much that has a zero or a one."""
    return _set_numbers(case, 2)


def numbers_to_one(case: Case) -> Iterator[Edit]:
    return _set_numbers(case, 1)


def numbers_to_zero(case: Case) -> Iterator[Edit]:
    return _set_numbers(case, 0)


def drop_flags(case: Case) -> Iterator[Edit]:
    variables = case.settings.variables

    def drop(name: str, flag: str) -> None:
        if rest := [other for other in FLAG.findall(variables.pop(name, "")) if other != flag]:
            variables[name] = " ".join(rest)

    yield from (functools.partial(drop, name, flag) for name, flag in _flags(case))
    yield from (functools.partial(case.settings.options.pop, name) for name in list(case.settings.options))


PASSES: list[Pass] = [drop_flags, rename, numbers_to_two, numbers_to_one, numbers_to_zero]
