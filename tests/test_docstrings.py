"""Every public name in the source documents its parameters and its return value."""

import ast
import re
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src" / "surefoot"
# Overrides inherit their documentation, and a property's summary describes its value.
EXEMPT_DECORATORS = re.compile(r"override|overload|setter")


def list_public_definitions(body, prefix=""):
    """Yield the qualified name and node of each public function, class and method."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield prefix + node.name, node
            if isinstance(node, ast.ClassDef):
                yield from list_public_definitions(node.body, f"{node.name}.")


def list_parameters(node):
    """Return the parameter names of a function, or of a class's constructor or dataclass."""
    if isinstance(node, ast.FunctionDef):
        names = [child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)]
        return [name for name in names if name not in ("self", "cls") and name[0] != "_"]
    for child in node.body:
        if isinstance(child, ast.FunctionDef) and child.name == "__init__":
            return list_parameters(child)
    header = " ".join(map(ast.unparse, [*node.decorator_list, *node.bases]))
    if not re.search("dataclass|NamedTuple", header):
        return []
    fields = [child for child in node.body if isinstance(child, ast.AnnAssign)]
    names = [field.target.id for field in fields if "ClassVar" not in ast.unparse(field.annotation)]
    return [name for name in names if name[0] != "_"]


def find_omissions(source):
    """Yield a description of each docstring, parameter or return value that `source` lacks."""
    for name, node in list_public_definitions(ast.parse(source).body):
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        if EXEMPT_DECORATORS.search(decorators):
            continue
        docstring = ast.get_docstring(node)
        if docstring is None:
            yield f"{name}: no docstring"
            continue
        for parameter in list_parameters(node):
            if not re.search(rf"^ +\**{parameter}:", docstring, re.MULTILINE):
                yield f"{name}: parameter {parameter}"
        if isinstance(node, ast.ClassDef) or re.search("property|contextmanager", decorators):
            continue
        has_result = ast.unparse(node.returns) not in ("None", "NoReturn")
        if has_result and not re.search(r"^(Return|Yield)", docstring, re.MULTILINE):
            yield f"{name}: return value"


def test_find_omissions_reports_missing_parameter_and_return_value():
    source = '''
def scale(values: list, factor: float) -> list:
    """Scale the values.

    Args:
        values: The numbers to scale.
    """
'''
    assert list(find_omissions(source)) == ["scale: parameter factor", "scale: return value"]


@pytest.mark.slow
def test_public_names_document_parameters_and_return_values():
    omissions = [
        f"{file.relative_to(SOURCE_DIRECTORY)} {omission}"
        for file in sorted(SOURCE_DIRECTORY.rglob("*.py"))
        for omission in find_omissions(file.read_text("utf-8"))
    ]
    assert omissions == []
