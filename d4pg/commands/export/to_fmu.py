"""Writing an FMI 2 co-simulation unit, and running it with FMPy."""

import hashlib
import shutil
import tempfile
import uuid
import zipfile
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

import fmpy
import numpy as np
from fmpy.fmi2 import FMU2Slave
from fmpy.validation import validate_fmu

from d4pg.commands.export import to_c
from d4pg.errors import RunFailed
from d4pg.policy.graph import Graph


def write(graph: Graph, name: str, remark: str, step_seconds: float | None, path: Path) -> None:
    header = to_c.header(graph, "policy", remark)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (sources := folder / "sources").mkdir()
        (sources / "policy.h").write_text(header)
        (sources / "unit.c").write_text(resources.files(__package__).joinpath("unit.c").read_text())
        (binaries := folder / "binaries" / fmpy.platform).mkdir(parents=True)
        library = binaries / f"{name}{fmpy.sharedLibraryExtension}"
        to_c.compile_c(sources, "-O2", "-shared", "-fPIC", "unit.c", "-o", str(library))
        guid = uuid.UUID(bytes=hashlib.sha256(header.encode()).digest()[:16])
        description = _description(graph, name, remark, step_seconds, f"{{{guid}}}")
        description.write(folder / "modelDescription.xml", "UTF-8", xml_declaration=True)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(file for file in folder.rglob("*") if file.is_file()):
                archive.write(file, file.relative_to(folder).as_posix())


def _description(
    graph: Graph, name: str, remark: str, step_seconds: float | None, guid: str
) -> ElementTree.ElementTree:
    add, counts = ElementTree.SubElement, (graph.inputs["observation"][0], graph.output_shape()[0])
    about = f"A control policy. Each communication step is one step of it. {remark}".strip()
    root = ElementTree.Element(
        "fmiModelDescription", fmiVersion="2.0", modelName=name, guid=guid, description=about, generationTool="d4pg"
    )
    unit = add(root, "CoSimulation", modelIdentifier=name, canNotUseMemoryManagementFunctions="true")
    add(add(unit, "SourceFiles"), "File", name="unit.c")
    if step_seconds:
        add(root, "DefaultExperiment", startTime="0", stepSize=repr(step_seconds))
    variables, structure = add(root, "ModelVariables"), add(root, "ModelStructure")
    for index in range(counts[0]):
        variable = add(
            variables, "ScalarVariable", name=f"observation_{index}", valueReference=str(index), causality="input"
        )
        add(variable, "Real", start="0")
    outputs, at_the_start = add(structure, "Outputs"), add(structure, "InitialUnknowns")
    for index in range(counts[1]):
        reference = counts[0] + index
        add(
            add(variables, "ScalarVariable", name=f"action_{index}", valueReference=str(reference), causality="output"),
            "Real",
        )
        add(outputs, "Unknown", index=str(reference + 1), dependencies="")  # it changes only in a step
        add(at_the_start, "Unknown", index=str(reference + 1))
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)


def run(path: Path, observations: np.ndarray) -> np.ndarray:
    """[episodes, steps, numbers] of observations to the same of actions."""
    if problems := validate_fmu(str(path)):
        raise RunFailed(f"The FMU is not valid, so it was not kept: {problems[0]}")
    description, folder = fmpy.read_model_description(str(path)), fmpy.extract(str(path))
    inputs, outputs = (
        [own.valueReference for own in description.modelVariables if own.causality == kind]
        for kind in ("input", "output")
    )
    unit = FMU2Slave(
        guid=description.guid, unzipDirectory=folder, modelIdentifier=description.coSimulation.modelIdentifier
    )
    unit.instantiate()
    actions = np.zeros((*observations.shape[:2], len(outputs)))
    try:
        for episode, steps in enumerate(observations):
            unit.reset()
            unit.setupExperiment(startTime=0)
            unit.enterInitializationMode()
            unit.exitInitializationMode()
            for step, observation in enumerate(steps):
                unit.setReal(inputs, observation.tolist())
                unit.doStep(step, 1)
                actions[episode, step] = unit.getReal(outputs)
    finally:
        unit.freeInstance()
        shutil.rmtree(folder, ignore_errors=True)
    return actions
