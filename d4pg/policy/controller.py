"""A controller that the user wrote.

Recognising the user's controller that a RESIDUAL policy corrects, which its file cannot hold.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.policy.actions import Actions
from d4pg.policy.task import Task
from d4pg.user_code import find_callable, parameters_of


class Controller:
    """`law` is a function from the simulator's observation to its action, or a class whose instances are."""

    def __init__(self, law: Callable[..., Any]) -> None:
        if inspect.isclass(law) and parameters_of(law, required=True) - {"args", "**"}:
            raise Refusal(
                f"The controller {law.__name__} takes arguments. Give an instance of it, or defaults for them."
            )
        self._law: Any = law() if inspect.isclass(law) else law
        if not callable(self._law):
            raise Refusal(f"The controller {type(self._law).__name__} needs a __call__(observation) method.")

    def reset(self, action: object = None) -> None:
        """`action` is where the actuators stand, which the user's `reset` gets if it has such an argument."""
        owner = getattr(self._law, "__self__", self._law)  # of a bound method, such as pid.update
        if callable(reset := getattr(owner, "reset", None)):
            reset(**({"action": action} if action is not None and "action" in parameters_of(reset) else {}))

    def __call__(self, observation: object, actions: Actions) -> np.ndarray:
        """Its action as [actions.size], from -1 to 1 or one-hot. One that is past the bounds saturates."""
        numbers = actions.finite_numbers_in(self._law(observation), "The controller returned")
        return actions.saturate(actions.from_numbers(numbers[None])[0])


_CHANGING_METHODS = ("append", "extend", "insert", "pop", "clear", "update", "setdefault", "fill")


def corrected_controller(settings: Settings, task: Task) -> Json:
    """What a policy file says of the controller: `identify` of the user's under RESIDUAL, and else nothing."""
    if settings.RESIDUAL is None or settings.CONTROLLER == "pi":
        return {}
    return identify(find_callable(settings.CONTROLLER, "CONTROLLER"))


def identify(controller: Callable[..., Any]) -> Json:
    """Its name, and digests of its code and of its constants, such as gains. The controller is not called.

    The digest of the code ignores comments and layout, and is None where Python cannot find the source.
    """
    constants: dict[str, object] = {}
    while isinstance(controller, functools.partial):
        constants |= {f"argument {index}": value for index, value in enumerate(controller.args)} | controller.keywords
        controller = controller.func
    owner = getattr(controller, "__self__", controller)  # of a bound method
    definition: Any = owner if inspect.isfunction(owner) or inspect.isclass(owner) else type(owner)
    definitions, outer_values = _reached_from(definition)
    trees = [tree for tree in map(_syntax_tree, definitions) if tree]
    state = {name for tree in trees for name in _changed_names(tree)}
    # A helper may change a list or a dict that it is handed.
    handed_on = {name for tree in trees for name in _arguments_of_calls(tree)}
    state |= {name for name in handed_on if isinstance(outer_values.get(name), list | dict)}
    constants |= {name: value for name, value in outer_values.items() if name not in state}
    if not inspect.isfunction(owner):
        constants |= _constructor_arguments(owner, definition, state)
    numbers = {name: _numbers(value) for name, value in sorted(constants.items())}
    return {
        "name": definition.__name__,
        "code": _digest("\n".join(map(ast.unparse, trees))) if trees else None,
        "constants": _digest(repr({name: value for name, value in numbers.items() if value is not None})),
    }


def difference(trained_with: Json, controller: Callable[..., Any]) -> str | None:
    """A sentence, if the controller is not the one that `identify` described. A released file describes none."""
    if not trained_with:
        return None
    given, name = identify(controller), str(trained_with.get("name"))[:80]
    if given["name"] != name:
        change = f"is given {given['name']}"
    elif given["code"] and trained_with.get("code") not in (None, given["code"]):
        change = "its code has changed since"
    elif given["constants"] != trained_with.get("constants"):
        change = "its constants have changed since"
    else:
        return None
    return f"This policy learnt to correct the controller {name}, but {change}. Give that one, or train again."


def _constructor_arguments(owner: object, definition: type, state: set[str]) -> dict[str, object]:
    """The attributes that are named as its constructor's arguments are. Others may be state, such as an integral."""
    try:
        parameters = inspect.signature(definition).parameters
    except ValueError:  # a built-in type
        return {}
    own = {} if owner is definition else getattr(owner, "__dict__", {})
    own = {name: value for name, value in own.items() if f"self.{name}" not in state}
    attributes = {name.lstrip("_").lower(): value for name, value in own.items()} | own
    return {name: attributes.get(name, attributes.get(name.lower(), p.default)) for name, p in parameters.items()}


def _reached_from(definition: Any) -> tuple[list[Any], dict[str, object]]:
    """A function or class, with the helpers of its own module that it uses; and the outer variables that they read."""
    definitions, values = [definition], dict[str, object]()
    for each in definitions:  # which grows as helpers are found
        functions = [each] if inspect.isfunction(each) else filter(inspect.isfunction, vars(each).values())
        for function in functions:
            with contextlib.suppress(ValueError):  # it names an outer variable that was never assigned
                used = inspect.getclosurevars(function)
                values |= {**used.globals, **used.nonlocals}
        for value in values.values():
            is_code = inspect.isfunction(value) or inspect.isclass(value)
            if is_code and value.__module__ == definition.__module__ and value not in definitions:
                definitions.append(value)
    return definitions, values


def _changed_names(tree: ast.AST) -> Iterator[str]:
    """The variables that the code assigns or changes in place. They are state, such as an integral."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    after_construction = [function for function in functions if not getattr(function, "name", "").endswith("init__")]
    for node in (node for function in after_construction for node in ast.walk(function)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node).partition("[")[0]
        elif isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS:
            yield ast.unparse(node.value).partition("[")[0]


def _arguments_of_calls(tree: ast.AST) -> Iterator[str]:
    """The variables that are passed whole to a function that is called by its bare name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield from (argument.id for argument in node.args if isinstance(argument, ast.Name))


def _numbers(value: Any) -> list[float] | None:
    """A number, or an array, list or dict of numbers, as floats; and None for anything else."""
    value = list(value.values()) if isinstance(value, dict) else value
    if isinstance(value, int | float | tuple | list | np.ndarray | np.number):
        with contextlib.suppress(TypeError, ValueError):
            return [float(f"{number:.6g}") for number in np.ravel(value).tolist()]
    return None


def _syntax_tree(definition: Any) -> ast.AST | None:
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        return ast.parse(textwrap.dedent(inspect.getsource(definition)))
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
