"""Writing a control law as an FMI 2.0 co-simulation unit, and running it with FMPy."""

import hashlib
import math
import tempfile
import uuid
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import fmpy
import numpy as np
from fmpy.validation import validate_fmu

from d4pg.commands.export import to_c
from d4pg.commands.export.model import ExportedLaw, Signal, escaped
from d4pg.console import notice
from d4pg.errors import RunFailed

_FMI_HEADERS = Path(fmpy.__file__).parent / "c-code"
_UNSAFE_IN_XML = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
_TIMING = (
    "It samples its inputs once in each period, and holds its outputs in between. A tool that steps all units "
    "together adds a delay of one communication step, which training did not have: step this unit before the plant, "
    "or make the communication step a small fraction of the period."
)


class _Names:
    """Gives each variable a name of its own: an observation and an action may share a key, or one may be "period"."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, wanted: str, causality: str) -> str:
        name = wanted = escaped(wanted, _UNSAFE_IN_XML)
        while name in self._taken or not name:
            name += f"_{causality}"
        if name != wanted:
            notice(f"The FMU's {causality} {wanted!r} is named {name!r}, so that each variable has a name of its own.")
        self._taken.add(name)
        return name


class _Real(NamedTuple):
    """A real variable of the unit."""

    name: str
    signal: Signal
    causality: str
    start: float
    description: str


def write(law: ExportedLaw, name: str, path: Path) -> None:
    """Writes the unit, with its sources and a binary for this machine. `name`, a C identifier, names the model."""
    names = _Names()
    reals = _reals(law, names)
    sources = {"policy.h": to_c.header(law, "policy"), "unit.c": to_c.source_file("unit.c")}
    guid = f"{{{uuid.UUID(bytes=hashlib.sha256(repr((sources, reals)).encode()).digest()[:16])}}}"
    sources["unit.h"] = (
        f'#define UNIT_PREFIX {name}_\n#define UNIT_GUID "{guid}"\n'
        f"static const double unit_start_values[] = {{{', '.join(repr(real.start) for real in reals)}}};\n"
    )
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("modelDescription.xml", _model_description(law, reals, names, name, guid))
        for file, text in sources.items():
            Path(scratch, file).write_text(text)
            archive.writestr(f"sources/{file}", text)
        library = f"{name}{fmpy.sharedLibraryExtension}"
        options = ("-O2", "-shared", "-fPIC", "-DDISABLE_PREFIX", f"-I{_FMI_HEADERS}")
        to_c.compile_c(Path(scratch), *options, "unit.c", "-o", library)
        archive.write(Path(scratch, library), f"binaries/{fmpy.platform}/{library}")


def _reals(law: ExportedLaw, names: _Names) -> list[_Real]:
    """The inputs, outputs and parameters, in the order of their value references, which unit.c relies on."""

    def real(signal: Signal, causality: str, start: float, about: str) -> _Real:
        return _Real(names.claim(signal.name, causality), signal, causality, start, about)

    inputs = [real(x, "input", float(min(max(0, x.low), x.high)), x.ranges()) for x in law.inputs]
    outputs = [real(x, "output", (x.low + x.high) / 2, x.ranges()) for x in law.outputs]
    about = "With take_over, where this actuator stands at the start"
    positions = [real(Signal(f"initial_{output.name}"), "parameter", output.start, about) for output in outputs]
    about = "The time between two samples. With 0, each communication step is one sample"
    period = real(Signal("period", low=0.0), "parameter", law.task.period or 0.0, about)
    return [*inputs, *outputs, *positions, period]


def _model_description(law: ExportedLaw, reals: list[_Real], names: _Names, name: str, guid: str) -> bytes:
    about = " ".join(["A control law.", *law.usage(), _TIMING])
    root = Element(
        "fmiModelDescription", fmiVersion="2.0", modelName=name, guid=guid, description=about, generationTool="d4pg"
    )
    abilities = {"canHandleVariableCommunicationStepSize": "true", "canNotUseMemoryManagementFunctions": "true"}
    unit = SubElement(root, "CoSimulation", abilities, modelIdentifier=name)
    SubElement(SubElement(unit, "SourceFiles"), "File", name="unit.c")
    if law.task.period:
        SubElement(root, "DefaultExperiment", startTime="0", stepSize=repr(law.task.period))
    _add_variables(SubElement(root, "ModelVariables"), reals, names)
    structure = SubElement(root, "ModelStructure")
    outputs = SubElement(structure, "Outputs")
    initial_unknowns = SubElement(structure, "InitialUnknowns")
    for index, real in enumerate(reals, 1):
        if real.causality == "output":
            SubElement(outputs, "Unknown", index=str(index), dependencies="")  # it changes only in a step
            SubElement(initial_unknowns, "Unknown", index=str(index))
    indent(root)
    return tostring(root, "UTF-8", xml_declaration=True)


def _add_variables(variables: Element, reals: list[_Real], names: _Names) -> None:
    def add(name: str, reference: int, causality: str, about: str, kind: str, attributes: dict[str, str]) -> None:
        variable = SubElement(variables, "ScalarVariable", name=name, valueReference=str(reference))
        variable.attrib |= {"causality": causality, "description": about}
        if causality in ("parameter", "local"):
            variable.set("variability", "fixed" if causality == "parameter" else "discrete")
        SubElement(variable, kind, attributes)

    for reference, (name, signal, causality, start, about) in enumerate(reals):
        numbers = {"min": signal.low, "max": signal.high} | ({} if causality == "output" else {"start": start})
        finite = {key: repr(float(number)) for key, number in numbers.items() if math.isfinite(number)}
        add(name, reference, causality, about, "Real", finite)
    take_over = names.claim("take_over", "parameter")
    bad_input = names.claim("bad_input", "local")
    add(take_over, 0, "parameter", "Start from the initial_ parameters", "Boolean", {"start": "false"})
    add(bad_input, 1, "local", "The last sample had a bad input, so the outputs are held", "Boolean", {})


def run(path: Path, observations: np.ndarray) -> np.ndarray:
    """Validates a unit, and returns its actions for `observations`. Both are [episodes, steps, numbers]."""
    if problems := validate_fmu(str(path)):
        raise RunFailed(f"The FMU is not valid, so it was not kept: {problems[0]}")
    model = fmpy.read_model_description(str(path))
    inputs = [variable.valueReference for variable in model.modelVariables if variable.causality == "input"]
    outputs = [variable.valueReference for variable in model.modelVariables if variable.causality == "output"]
    period = float(model.defaultExperiment.stepSize) if model.defaultExperiment else 1.0
    actions = np.zeros((*observations.shape[:2], len(outputs)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        unit = fmpy.instantiate_fmu(fmpy.extract(str(path), folder), model)
        try:
            for episode, steps in enumerate(observations):
                unit.reset()
                unit.setupExperiment(startTime=0)
                unit.enterInitializationMode()
                unit.exitInitializationMode()
                for step, observation in enumerate(steps):
                    unit.setReal(inputs, observation.tolist())
                    unit.doStep(step * period, period)
                    actions[episode, step] = unit.getReal(outputs)
        finally:
            unit.freeInstance()
    return actions
