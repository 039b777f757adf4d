"""A recipe for an environment that can travel to a worker, and making one from it."""

import ctypes.util
import dataclasses
import functools
import importlib
import inspect
import math
import os
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d4pg import user_code
from d4pg.config.presets import EXTRAS, NAMESPACES
from d4pg.console import warn
from d4pg.envs import naming
from d4pg.envs.adapter import AnyEnv, render_modes
from d4pg.envs.simulator import ACTUATOR_GAIN, DEAD_TIME, IS_VARIED, Simulators
from d4pg.envs.vector import adapt
from d4pg.errors import Refusal, missing_extra
from d4pg.files import Json
from d4pg.pickling import Pickled
from d4pg.policy.controller import Controller
from d4pg.policy.preprocessing import Preprocessing
from d4pg.user_code import parameters_of


@dataclass(frozen=True)
class EnvSource:
    """ENV, its arguments, the controller and the user's other parts, pickled so that workers can make copies."""

    name: str  # from `naming.canonical_name`
    factory: Pickled  # the factory or the id's spec, unless the name will find it; and the arguments
    from_file: bool  # the name was read from a policy, so it may be a stranger's
    controller: Pickled | None = None
    parts: Pickled | None = None
    is_gymnasiums: bool = False  # it is an id of one of Gymnasium's own classes
    folders: tuple[Path, ...] = ()  # to import from, on another machine
    packed_at: float = field(default_factory=time.time, compare=False)

    @classmethod
    def pack(
        cls,
        name: str,
        env: object,
        kwargs: Json,
        controller: object = None,
        from_file: bool = False,
        parts: object = None,
    ) -> "EnvSource":
        """`env`, `kwargs` and `controller` are the settings ENV, ENV_KWARGS and CONTROLLER.

        `parts` holds any other objects of the user's that a worker needs.
        """
        factory = env if callable(env) or hasattr(env, "entry_point") else naming.spec_of(name)
        modules = () if callable(env) else naming.modules_of(name, factory)
        pickled_factory = Pickled.of((factory, kwargs), "ENV or ENV_KWARGS", modules)
        pickled_parts = None if parts is None else Pickled.of(parts, "EXPLORATION or ALGO")
        is_gymnasiums = str(getattr(factory, "entry_point", "")).startswith("gymnasium.")
        return cls(name, pickled_factory, from_file, None, pickled_parts, is_gymnasiums).with_controller(controller)

    def with_controller(self, controller: object) -> "EnvSource":
        law = None if controller is None else user_code.find_callable(controller, "The controller")
        return dataclasses.replace(self, controller=None if law is None else Pickled.of(law, "The controller"))

    def open_parts(self) -> Any:
        """A new copy of the `parts` that were packed, or None."""
        self._extend_import_path()
        return self.parts and self.parts.open()

    def root(self) -> Path | None:
        """The folder that another machine needs a copy of, or None if all the code is installed."""
        others = [pickled for pickled in (self.controller, self.parts) if pickled]
        files = [file for pickled in (self.factory, *others) for file in pickled.files.values()]
        users_file = naming.local_file(self.name) or next(iter(files), None)
        if users_file is None:
            return None if (":" in self.name or naming.is_public_task(self.name)) and not others else Path.cwd()
        return Path.cwd() if users_file.resolve().is_relative_to(Path.cwd()) else users_file.resolve().parent

    def relative_to(self, root: Path) -> "EnvSource":
        """The same, for a worker whose current folder is a copy of `root`."""

        def moved(path: Path) -> Path:
            return path.relative_to(root) if path.is_relative_to(root) else path

        def with_moved_files(pickled: Pickled) -> Pickled:
            return dataclasses.replace(pickled, files={key: moved(path) for key, path in pickled.files.items()})

        place, attribute = naming.split(self.name)
        searched = [Path(entry).resolve() for entry in sys.path]
        folders = [moved(path) for path in searched if path.is_relative_to(root) and not user_code.is_installed(path)]
        return dataclasses.replace(
            self,
            name=f"{moved(Path(place))}:{attribute}" if place.endswith(".py") else self.name,
            factory=with_moved_files(self.factory),
            controller=self.controller and with_moved_files(self.controller),
            parts=self.parts and with_moved_files(self.parts),
            folders=tuple(folders),
            packed_at=math.inf,  # the copies are newer, and nobody edits them
        )

    def make(self, preprocessing: Preprocessing, worker_index: int = 0, render_mode: str | None = None) -> Simulators:
        """A batch of one simulator. If it grows, the others get the worker indices that follow, and do not draw."""

        def make_env(index: int, changes: Mapping[str, Any]) -> AnyEnv:
            mode = "rgb_array" if preprocessing.from_pixels else None if index else render_mode
            return self._make_env(changes, worker_index + index, mode)

        pickled = self.controller  # each opening gives a copy
        imported_before = set(sys.modules)
        simulators = Simulators(make_env, preprocessing, (lambda: Controller(pickled.open())) if pickled else None)
        if self.is_gymnasiums:  # the lander can fly out of its bounds, which is harmless and not the user's to mend
            simulators.report_misfit = lambda text: None
        for file in user_code.files_edited_since(self.packed_at, sys.modules.keys() - imported_before):
            warn(f"{file.name} was edited after this work began, and a new worker now runs the edited code.")
        return simulators

    def whole_number_arguments(self, names: Collection[str], env: AnyEnv) -> set[str]:
        """The arguments among `names` whose usual value is an int. Refuses any that the simulator does not take."""
        factory, kwargs = self._open()
        _refuse_unknown_parameters(factory, names, env)
        creator, arguments = (factory, kwargs) if callable(factory) else (_creator(factory), factory.kwargs | kwargs)
        parameters = inspect.signature(creator).parameters

        def is_whole(name: str) -> bool:
            annotation = parameters[name].annotation if name in parameters else None
            if annotation in (int, "int", float, "float"):
                return annotation in (int, "int")
            value = arguments.get(name, parameters[name].default if name in parameters else None)
            return isinstance(value, int | np.integer)

        return set(filter(is_whole, names))

    def _make_env(self, changes: Mapping[str, Any], worker_index: int, render_mode: str | None) -> AnyEnv:
        _prepare_graphics(render_mode)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            factory, kwargs = self._open()
            takes = _variable_arguments(factory)
            arguments = {name: value for name, value in changes.items() if name in takes or "**" in takes}
            token = IS_VARIED.set(bool(changes))
            try:
                env = _build(factory, kwargs | arguments, worker_index, render_mode)
            finally:
                IS_VARIED.reset(token)
            env.argument_names = frozenset(takes)
            if of_model := {name: value for name, value in changes.items() if name not in arguments}:
                _refuse_unknown_parameters(factory, of_model, env)
                env.set_model_parameters(of_model)
        if render_mode:
            env.adopt_render_mode(render_mode)
        return env

    def _extend_import_path(self) -> None:
        for folder in reversed(self.folders):
            user_code.search_first(folder.resolve())

    def _open(self) -> tuple[Any, Json]:
        """The factory or the id's spec, and a fresh copy of its arguments."""
        self._extend_import_path()
        factory, kwargs = self.factory.open()
        return factory or self._find(), kwargs

    def _find(self) -> object:
        """Imports the factory, or looks up the id's spec, by name alone."""
        place, attribute = naming.split(self.name)
        if not place:
            _register_namespace(attribute)
            return _spec(attribute)
        module = user_code.import_file(Path(place)) if place.endswith(".py") else user_code.import_module(place)
        try:
            factory = functools.reduce(getattr, attribute.split("."), module)
        except AttributeError:
            if attribute.rpartition("-v")[2].isdigit() or attribute in naming.registered():
                return naming.with_creator(_spec(attribute), module)
            raise Refusal(f"{place} has no {attribute!r}. Set ENV to a class or function in it.") from None
        if not callable(factory):
            raise Refusal(f"{self.name} is not a class or a function. Set ENV to one that makes the environment.")
        # Otherwise a policy file could name any function at all, with arguments of its choice.
        users_own = naming.local_file(self.name) and getattr(factory, "__module__", None) == module.__name__
        if self.from_file and not (users_own or naming.is_environment_class(factory)):
            raise Refusal(
                f"The file names {self.name!r} as its environment, which is neither an environment class nor your "
                "own code. If you trust it, give it yourself as ENV=..."
            )
        return factory


def _register_namespace(env_id: str) -> None:
    """Imports the package that registers ids such as "dm_control/...", or names the extra that installs it."""
    module, extra = NAMESPACES.get(env_id.partition("/")[0], ("gymnasium", None))
    # Or dm_control looks for a display as it is imported. The value must not stay: Gymnasium's renderer rejects it.
    headless = extra and not has_display() and "MUJOCO_GL" not in os.environ
    os.environ.update({"MUJOCO_GL": "off"} if headless else {})
    try:
        importlib.import_module(module)
    except ImportError:
        if extra is None:
            raise
    finally:
        if headless:
            del os.environ["MUJOCO_GL"]
    if extra and not any(known.startswith(env_id.partition("/")[0]) for known in naming.registered()):
        raise missing_extra(env_id, extra)


def _spec(env_id: str) -> object:
    specs = naming.registered()
    return specs[naming.match_id(env_id, specs)]


def _build(factory: Any, kwargs: Json, worker_index: int, render_mode: str | None) -> AnyEnv:
    """Calls the factory or makes the spec. It gets `worker_index` and `render_mode` only if it takes them."""
    spec = None if callable(factory) else factory
    creator = factory if spec is None else _creator(spec)
    takes = parameters_of(creator)
    kwargs = dict(kwargs)
    if "worker_index" in takes:
        kwargs["worker_index"] = worker_index
    offered = render_modes(creator)
    accepted = "render_mode" in takes or ("**" in takes and (spec or offered))
    if render_mode and accepted and (render_mode in offered or not offered):
        kwargs["render_mode"] = render_mode
    if spec is None:
        _refuse_wrong_arguments(creator, kwargs)
        return adapt(creator(**kwargs))
    own_kwargs = {**spec.kwargs, **{key: value for key, value in kwargs.items() if key != "max_episode_steps"}}
    _refuse_wrong_arguments(creator, own_kwargs)
    import gymnasium

    if isinstance(spec, gymnasium.envs.registration.EnvSpec):
        return adapt(gymnasium.make(spec, disable_env_checker=True, **kwargs))
    # gym.make's wrappers take only gym's last API, and its checker fails on NumPy 2.
    return AnyEnv(creator(**own_kwargs), kwargs.get("max_episode_steps", spec.max_episode_steps))


def _creator(spec: Any) -> Callable[..., object]:
    """The class or function behind an id."""
    import gymnasium

    if callable(spec.entry_point):
        return spec.entry_point
    try:
        return gymnasium.envs.registration.load_env_creator(spec.entry_point)
    except (ImportError, gymnasium.error.DependencyNotInstalled):
        for package, extra in EXTRAS.items():
            if spec.entry_point.startswith(package):
                raise missing_extra(spec.id, extra) from None
        raise


def _variable_arguments(factory: Any) -> set[str]:
    return parameters_of(factory if callable(factory) else _creator(factory)) - {"worker_index", "render_mode"}


def _refuse_unknown_parameters(factory: Any, names: Collection[str], env: AnyEnv) -> None:
    """Refuses any name from RANDOMISE or --vary that the simulator does not take."""
    takes = _variable_arguments(factory).union(env.model_parameters())
    if "**" not in takes and (unknown := [name for name in names if name not in takes]):
        known = textwrap.shorten(", ".join([ACTUATOR_GAIN, DEAD_TIME, *sorted(takes)]), 600)
        raise Refusal(f"The simulator has no argument {unknown[0]!r} to vary. What can be varied is {known}.")


def _refuse_wrong_arguments(creator: Callable[..., object], kwargs: Json) -> None:
    try:
        signature = inspect.signature(creator)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise Refusal(f"ENV_KWARGS does not fit the environment: {error}. It takes {takes}.") from None


def has_display() -> bool:
    return sys.platform != "linux" or any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY"))


def _prepare_graphics(render_mode: str | None) -> None:
    """Lets pygame and MuJoCo draw without a screen. Both read these before their first use."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    if render_mode and not has_display():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        for backend, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
            if "MUJOCO_GL" not in os.environ and ctypes.util.find_library(library):
                os.environ["MUJOCO_GL"] = backend
