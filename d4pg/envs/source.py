"""A recipe for an environment that can travel to a worker, and making one from it."""

import contextlib
import ctypes.util
import dataclasses
import functools
import importlib
import inspect
import os
import pickle
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from d4pg import user_code
from d4pg.config.presets import EXTRAS, NAMESPACES
from d4pg.envs import naming
from d4pg.envs.dialects import AnyEnv, can_draw, parameters_of
from d4pg.envs.simulator import Simulator
from d4pg.envs.task import Controls
from d4pg.errors import Refusal, missing_extra


@dataclass(frozen=True)
class EnvSource:
    name: str
    # The factory, if it has no name to be found by, and the keyword arguments. They are pickled by
    # reference and by value, as each way fails for some. These bytes only ever go to our own workers.
    parcels: tuple[bytes, ...]
    files: dict[str, Path]  # the user's modules that the parcels refer to
    from_file: bool  # the name was read from a policy or a checkpoint, so it may be a stranger's
    folders: tuple[Path, ...] = ()  # to import from, on another machine

    @classmethod
    def pack(cls, name: str, env: Any, kwargs: dict[str, Any], from_file: bool = False) -> "EnvSource":
        factory = env if callable(env) else None
        if factory is None and ":" not in name and not naming.is_stock(name):
            factory = naming.registered()[name]  # registered by the user's code, in this process only
        parcels, problem = [], None
        for pickler in (pickle, cloudpickle):
            try:
                parcels.append(pickler.dumps((factory, kwargs)))
            except Exception as error:
                problem = error
        if not parcels:
            raise Refusal(
                f"ENV or ENV_KWARGS cannot be sent to a worker process ({problem}). Pass plain values, "
                "and open files and connections inside the environment's __init__."
            )
        files = {key: path for key, path in user_code.imported_files.items() if key.encode() in parcels[0]}
        return cls(name, tuple(parcels), files, from_file)

    def root(self) -> Path | None:
        """The folder that another machine needs a copy of, or None if all the code is installed."""
        own = naming.local_file(self.name) or next(iter(self.files.values()), None)
        if own is None:
            return None if ":" in self.name or naming.is_stock(self.name) else Path.cwd()
        return Path.cwd() if own.resolve().is_relative_to(Path.cwd()) else own.resolve().parent

    def relative_to(self, root: Path) -> "EnvSource":
        """The same, for a worker whose current folder is a copy of `root`."""

        def moved(path: Path) -> Path:
            return path.relative_to(root) if path.is_relative_to(root) else path

        place, attribute = naming.split(self.name)
        name = f"{moved(Path(place))}:{attribute}" if place.endswith(".py") else self.name
        searched = [Path(entry).resolve() for entry in sys.path]
        folders = [moved(path) for path in searched if path.is_relative_to(root) and not user_code.is_installed(path)]
        files = {key: moved(path) for key, path in self.files.items()}
        return dataclasses.replace(self, name=name, files=files, folders=tuple(folders))

    def make(self, controls: Controls, worker_index: int = 0, render_mode: str | None = None) -> Simulator:
        render_mode = "rgb_array" if controls.from_pixels else render_mode
        _prepare_graphics(render_mode)
        factory, kwargs = self._unpack()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            env = _build(factory or self._find(), kwargs, worker_index, render_mode)
        if render_mode:
            env.adopt_render_mode(render_mode)
        return Simulator(env, controls)

    def _unpack(self) -> tuple[Any, dict[str, Any]]:
        for folder in reversed(self.folders):
            user_code.search_first(folder.resolve())
        for module_name, path in self.files.items():
            user_code.import_file(path, module_name)
        for parcel in self.parcels[:-1]:
            with contextlib.suppress(AttributeError, ImportError):
                return pickle.loads(parcel)
        return pickle.loads(self.parcels[-1])

    def _find(self) -> Any:
        place, attribute = naming.split(self.name)
        if not place:
            _register_namespace(attribute)
            return _spec(attribute)
        if self.from_file and place.endswith(".py") and user_code.is_installed(Path(place)):
            raise self._untrusted()
        module = user_code.import_file(Path(place)) if place.endswith(".py") else _import(place)
        try:
            factory = functools.reduce(getattr, attribute.split("."), module)
        except AttributeError:
            if attribute.rpartition("-v")[2].isdigit() or attribute in naming.registered():
                return _spec(attribute)
            raise Refusal(f"{place} has no {attribute!r}. Set ENV to a class or function in it.") from None
        if not callable(factory):
            raise Refusal(f"{self.name} is not a class or a function. Set ENV to one that makes the environment.")
        # Otherwise a policy file could name any function at all, with arguments of its choice.
        users_own = naming.local_file(self.name) and getattr(factory, "__module__", None) == module.__name__
        if self.from_file and not (users_own or naming.is_environment_class(factory)):
            raise self._untrusted()
        return factory

    def _untrusted(self) -> Refusal:
        return Refusal(
            f"The file names {self.name!r} as its environment, which is neither an environment class nor your "
            "own code. If you trust it, give it yourself as ENV=..."
        )


def _import(module_name: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise Refusal(
            f'There is no module {module_name!r}. Install it, or give its file as ENV="path/to/file.py:Class".'
        ) from None


def _register_namespace(env_id: str) -> None:
    module, extra = NAMESPACES.get(env_id.partition("/")[0], ("gymnasium", None))
    if extra and not has_display():
        os.environ.setdefault("MUJOCO_GL", "disable")  # or dm_control looks for a display as it is imported
    try:
        importlib.import_module(module)
    except ImportError:
        if extra is None:
            raise
    if extra and not any(known.startswith(env_id.partition("/")[0]) for known in naming.registered()):
        raise missing_extra(env_id, extra)


def _spec(env_id: str) -> Any:
    specs = naming.registered()
    return specs[naming.match_id(env_id, specs)]


def _build(factory: Any, kwargs: dict[str, Any], worker_index: int, render_mode: str | None) -> AnyEnv:
    spec = None if callable(factory) else factory
    creator = factory if spec is None else _creator(spec)
    takes = parameters_of(creator)
    kwargs = dict(kwargs)
    if "worker_index" in takes:
        kwargs["worker_index"] = worker_index
    if render_mode and ("render_mode" in takes or ("**" in takes and (spec or can_draw(creator, render_mode)))):
        kwargs["render_mode"] = render_mode
    if spec is None:
        _refuse_wrong_arguments(creator, kwargs)
        return AnyEnv(creator(**kwargs))
    own_kwargs = {**spec.kwargs, **{key: value for key, value in kwargs.items() if key != "max_episode_steps"}}
    _refuse_wrong_arguments(creator, own_kwargs)
    import gymnasium

    if isinstance(spec, gymnasium.envs.registration.EnvSpec):
        return AnyEnv(gymnasium.make(spec, disable_env_checker=True, **kwargs))
    # gym.make's wrappers take only gym's last API, and its checker fails on NumPy 2.
    return AnyEnv(creator(**own_kwargs), kwargs.get("max_episode_steps", spec.max_episode_steps))


def _creator(spec: Any) -> Any:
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


def _refuse_wrong_arguments(creator: Any, kwargs: dict[str, Any]) -> None:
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
