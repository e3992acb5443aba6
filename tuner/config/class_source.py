"""The source of a plugin file for a class that is defined in a notebook or a script.

The file has the class, and the imports, constants, functions and classes that it refers to. As a
file, it gets a plugin's fingerprint, and is sent to workers, tracked and exported as any plugin is.
"""

import ast
import contextlib
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tuner.config.plugins import OWN_PACKAGES
from tuner.errors import BadInput

type Definition = type | FunctionType
type DefinitionNode = ast.ClassDef | ast.FunctionDef

MAX_CONSTANT_LENGTH = 10_000


def create_module_source(root: type) -> str:
    builder = _ModuleBuilder(root.__module__)
    builder.add_name(root.__name__, root)
    imports = "\n".join(sorted(builder.imports))
    source = "\n\n\n".join([imports, *builder.statements]).lstrip() + "\n"
    _check_attributes(builder.classes, source, root.__module__)
    return source


def _check_attributes(classes: dict[str, type], source: str, module_name: str) -> None:
    """A class's source does not show later assignments, or the locals that its body read."""
    namespace: dict[str, Any] = {"__name__": module_name}
    try:
        exec(source, namespace)
    except Exception as error:
        raise BadInput(f"its source does not run on its own: {error!r}.") from None
    for class_name, live_class in classes.items():
        for name, value in vars(live_class).items():
            is_compared = name == "parameters" or isinstance(value, int | float | str)
            if not is_compared or name.startswith("__"):
                continue
            if repr(getattr(namespace[class_name], name, None)) != repr(value):
                raise BadInput(
                    f"{class_name}.{name} is {value!r}, which its source does not say. Write that "
                    "value in the class body, or make it a parameter."
                )


def _is_user_module(module_name: str) -> bool:
    """Whether it is a file of the user's, which is neither installed nor part of ood-tuner."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if not path or module_name.partition(".")[0] in {*OWN_PACKAGES, *sys.stdlib_module_names}:
        return False
    return not {"site-packages", "dist-packages"} & set(Path(path).parts)


class _ModuleBuilder:
    """Copies the definitions of `module_name` and of the user's other modules; imports the rest."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name
        self._values: dict[str, Any] = {}
        self.imports: set[str] = set()
        self.classes: dict[str, type] = {}
        # Each follows those that it refers to.
        self.statements: list[str] = []

    def add_name(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise BadInput(
                    f"'{name}' has been redefined. Run the definitions that use it again."
                )
            return
        self._values[name] = value
        module_name = getattr(value, "__module__", None) or ""
        if isinstance(value, ModuleType):
            if _is_user_module(value.__name__):
                raise BadInput(
                    f"it uses your module '{value.__name__}', which cannot be saved whole. "
                    f"Write 'from {value.__name__} import …'."
                )
            self.imports.add(f"import {_format_alias(value.__name__, name)}")
        elif not callable(value):
            self.statements.append(f"{name} = {_format_constant(name, value)}")
        elif module_name == self._module_name or _is_user_module(module_name):
            self._add_definition(name, inspect.unwrap(value))
        else:
            self.imports.add(_format_import(name, value))

    def _add_definition(self, name: str, definition: Any) -> None:
        if not isinstance(definition, type | FunctionType):
            raise _create_unsupported_error(name, definition)
        node, source = _find_source(definition)
        namespace = _get_namespace(definition)
        for global_name in sorted(_list_global_names(source) - {node.name}):
            if global_name in namespace:
                self.add_name(global_name, namespace[global_name])
        self._add_submodules(node, namespace)
        self.statements.append(source)
        if isinstance(definition, type):
            self.classes[name] = definition
        if name != node.name:
            self.statements.append(f"{name} = {node.name}")

    def _add_submodules(self, node: DefinitionNode, namespace: dict[str, Any]) -> None:
        """`import scipy` alone may not provide `scipy.special`."""
        for child in ast.walk(node):
            if not isinstance(child, ast.Attribute):
                continue
            dotted_name = ast.unparse(child)
            package_name = dotted_name.partition(".")[0]
            if (
                dotted_name in sys.modules
                and namespace.get(package_name) is sys.modules[package_name]
            ):
                self.imports.add(f"import {dotted_name}")


def _find_source(definition: Definition) -> tuple[DefinitionNode, str]:
    """`inspect.getsource` fails for a class in a notebook, whose module has no file."""
    for filename, line_number in _list_locations(definition):
        lines = linecache.getlines(filename)
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(lines))):
                if not isinstance(node, ast.ClassDef | ast.FunctionDef):
                    continue
                first_line = min(each.lineno for each in [node, *node.decorator_list])
                last_line = node.end_lineno or first_line
                if node.name == definition.__name__ and first_line <= line_number <= last_line:
                    if node.col_offset:  # Removing the indentation could change a string.
                        return node, ast.unparse(node)
                    return node, "".join(lines[first_line - 1 : last_line]).rstrip()
    raise BadInput(
        f"the source of '{definition.__name__}' is not available. Define it with 'class' or 'def' "
        "in a notebook or a file."
    )


def _list_locations(definition: Definition) -> Iterator[tuple[str, int]]:
    """The files and lines that may be inside the definition, the most certain first."""
    for function in _list_functions(definition):
        yield function.__code__.co_filename, function.__code__.co_firstlineno
    # A class without methods records only its first line, and only since Python 3.13.
    line_number = vars(definition).get("__firstlineno__", 0)
    module_file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    for filename in [module_file] if module_file else list(linecache.cache)[::-1]:
        yield filename, line_number


def _list_functions(definition: Definition) -> list[FunctionType]:
    if isinstance(definition, FunctionType):
        return [definition]
    members = [getattr(member, "fget", member) for member in vars(definition).values()]
    functions = [inspect.unwrap(getattr(member, "__func__", member)) for member in members]
    return [function for function in functions if isinstance(function, FunctionType)]


def _get_namespace(definition: Definition) -> dict[str, Any]:
    """The module's globals, then the variables of any enclosing function."""
    namespace = dict(vars(sys.modules[definition.__module__]))
    for function in _list_functions(definition):
        namespace |= inspect.getclosurevars(function).nonlocals
    if isinstance(definition, type):
        namespace |= {base.__name__: base for base in definition.__bases__}
    return namespace


def _list_global_names(source: str) -> set[str]:
    names, tables = set(), [symtable.symtable(source, "<definition>", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_referenced() and symbol.is_global():
                names.add(symbol.get_name())
    return {name for name in names if not name.startswith("__")}


def _format_alias(original_name: str, name: str) -> str:
    return name if original_name == name else f"{original_name} as {name}"


def _format_import(name: str, value: Any) -> str:
    original_name = getattr(value, "__name__", name)
    module_name = getattr(value, "__module__", "")
    if getattr(sys.modules.get(module_name), original_name, None) is not value:
        raise _create_unsupported_error(name, value)
    return f"from {module_name} import {_format_alias(original_name, name)}"


def _format_constant(name: str, value: Any) -> str:
    text = repr(value)
    if isinstance(value, float):
        return f"float('{value}')" if "n" in text else text  # inf, nan and NumPy's floats.
    if isinstance(value, set):  # Its order differs between processes.
        text = f"{{{', '.join(sorted(map(repr, value)))}}}" if value else text
    with contextlib.suppress(ValueError, SyntaxError):
        if len(text) <= MAX_CONSTANT_LENGTH and type(ast.literal_eval(text)) is type(value):
            return text
    raise _create_unsupported_error(name, value)


def _create_unsupported_error(name: str, value: Any) -> BadInput:
    return BadInput(
        f"it uses the variable '{name}', a {type(value).__name__}, which cannot be saved as source "
        "code. Create that value inside the class, or make it a literal such as a number or a list."
    )
