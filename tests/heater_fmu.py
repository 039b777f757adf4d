"""Builds the manual's heater as a co-simulation FMU, from C."""

import functools
import inspect
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import fmpy
import pytest
from fmpy import fmi2, fmi3

# Two lags, of 15 and 60 s. With leak = 0 the second is an integrator.
SOURCE = r"""
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
enum { VALVE, TEMPERATURE, GAIN, LEAK, ELEMENT, TOLERANCE, START, COUNT };
static int instances;

static int reset(double *v) { for (int i = 0; i < COUNT; i++) v[i] = i == GAIN || i == LEAK; return 0; }
static void *make(void) {
    if (++instances > 1000) abort();  /* as some tools' FMUs do */
    if (getenv("HEATER_PIDS")) {
        FILE *file = fopen(getenv("HEATER_PIDS"), "a");
        fprintf(file, "%d\n", (int)getpid());
        fclose(file);
    }
    double *v = malloc(COUNT * sizeof *v);
    reset(v);
    return v;
}
static int step(double *v, double seconds) {
    if (v[TEMPERATURE] > 90) return 3;  /* its solver gives up */
    for (int i = 0; i < 200; i++) {
        v[TEMPERATURE] += seconds / 200 * (v[ELEMENT] - v[LEAK] * v[TEMPERATURE]) / 60;
        v[ELEMENT] += seconds / 200 * (v[GAIN] * v[VALVE] - v[ELEMENT]) / 15;
    }
    return 0;
}
#define GET { for (size_t i = 0; i < n; i++) values[i] = v[references[i]]; return 0; }
#define SET { for (size_t i = 0; i < n; i++) v[references[i]] = values[i]; return v[VALVE] < -100 ? 3 : 0; }
#define EXPERIMENT (double *v, bool defined, double tolerance, double start) \
    { v[TOLERANCE] = defined * tolerance; v[START] = start; return 0; }
#define ACCESS double *v, const unsigned *references, size_t n, double *values

void *fmi2Instantiate(void) { return make(); }
void fmi2FreeInstance(double *v) { free(v); }
int fmi2Reset(double *v) { return RESET_STATUS ? RESET_STATUS : reset(v); }
int fmi2SetupExperiment EXPERIMENT
int fmi2EnterInitializationMode(void) { return 0; }
int fmi2ExitInitializationMode(double *v) { return v[LEAK] < 0 ? 3 : 0; }
int fmi2GetReal(ACCESS) GET
int fmi2SetReal(ACCESS) SET
int fmi2DoStep(double *v, double time, double seconds) { return step(v, seconds); }

void *fmi3InstantiateCoSimulation(void) { return make(); }
void fmi3FreeInstance(double *v) { free(v); }
int fmi3Reset(double *v) { return fmi2Reset(v); }
int fmi3EnterInitializationMode EXPERIMENT
int fmi3ExitInitializationMode(void) { return 0; }
int fmi3GetFloat64(ACCESS) GET
int fmi3SetFloat64(ACCESS) SET
int fmi3DoStep(double *v, double time, double seconds, bool final, bool *event, bool *terminate) {
    *terminate = v[TEMPERATURE] > 90;  /* it asks to end, with no error */
    return *terminate ? 0 : step(v, seconds);
}
"""
KINDS = ["Float32", "Int8", "UInt8", "Int16", "UInt16", "Int32", "UInt32", "Int64", "UInt64", "Boolean", "String"]
# The standard's other functions, which FMPy looks up and a Loop never calls.
STANDARD = set(re.findall(r"fmi[23][A-Z]\w+", inspect.getsource(fmi2) + inspect.getsource(fmi3)))
STANDARD |= {f"fmi3{verb}{kind}" for verb in ("Get", "Set") for kind in KINDS}  # which FMPy may spell in a loop
UNUSED = "".join(f"int {name}(void) {{ abort(); }}\n" for name in sorted(STANDARD - set(re.findall(r"\w+", SOURCE))))
VARIABLES = {"valve": "input", "temperature": "output", "gain": "parameter", "leak": "parameter", "element": "local"}
VARIABLES |= {"tolerance": "local", "start": "local"}  # as the experiment was set up
FIXED = {"parameter": ' variability="fixed"'}
ANY_STEP = 'canHandleVariableCommunicationStepSize="true"'


@functools.cache
def compiled(reset_fails):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library")
        command = ["cc", "-shared", "-fPIC", "-O1", f"-DRESET_STATUS={3 * reset_fails}", "-xc", "-", "-o", library]
        subprocess.run(command, input=SOURCE + UNUSED, text=True, check=True)
        return library.read_bytes()


def build(folder, version=2, reset_fails=False, platform=None, kind="CoSimulation", steps=ANY_STEP, valve=""):
    """`steps` and `valve` are attributes of the interface and of the valve's type."""
    form = "<ScalarVariable {}><Real {}/></ScalarVariable>" if version == 2 else "<Float64 {} {}/>"
    variables = "".join(
        form.format(
            f'name="{name}" valueReference="{index}" causality="{causality}"' + FIXED.get(causality, ""),
            valve if name == "valve" else "",
        )
        for index, (name, causality) in enumerate(VARIABLES.items())
    )
    description = f"""<fmiModelDescription fmiVersion="{version}.0" modelName="heater" guid="0" instantiationToken="0">
        <{kind} modelIdentifier="heater" {steps}/><DefaultExperiment startTime="7" tolerance="1e-8"/>
        <ModelVariables>{variables}</ModelVariables><ModelStructure/></fmiModelDescription>"""
    platform = platform or (fmpy.platform if version == 2 else fmpy.platform_tuple)
    with zipfile.ZipFile(folder / "heater.fmu", "w") as archive:
        archive.writestr("modelDescription.xml", description)
        archive.writestr(f"binaries/{platform}/heater{fmpy.sharedLibraryExtension}", compiled(reset_fails))
    return folder / "heater.fmu"
