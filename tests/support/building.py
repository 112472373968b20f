"""Programs, plans and models from schedules that a test chooses itself."""

import numpy as np

import ansorlite as al
from ansorlite.compiler import assembly
from ansorlite.compiler.database import Choice
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.plan.launching import PLAIN
from ansorlite.runtime.archive import Package
from ansorlite.runtime.executables import Planned
from ansorlite.sketches.space import Space
from support.graphs import by_onnxruntime


def program_of(*arguments, **options):
    return import_whole(open_network(*arguments, **options)).program


def spaces_of(program, target):
    return {definition: Space(definition, target, chained=True) for definition in program.weights}


def plan_of(program, target, candidates, tracks=1):
    choice = Choice(tuple(candidates), (PLAIN,) * len(program.calls), tracks)
    return assembly.plan_of(program, target, choice)


def candidates_with(program, alternatives, target):
    """Default schedules for the program's calls, with those alternatives taken."""
    others = {number: call for each in alternatives for number, call in each.calls.items()}
    calls = (others.get(number, call) for number, call in enumerate(program.calls))
    return [Space(call.definition, target, chained=True).candidate() for call in calls]


def model_from(package, machine):
    return al.Model(Planned(package, machine))


def runnable(plan, machine):
    """A model, with machine code only if a GPU needs it."""
    package = assembly.build_package(plan, machine) if machine.has_gpu else Package(plan, {})
    return model_from(package, machine)


def saved_and_right(path, file, feeds, shapes, device, atol):
    """The model, after it was saved, loaded and found right on each of the inputs."""
    al.compile(file, shapes=shapes, device=device).save(path)
    model = al.load(path, device=device)
    for inputs in feeds:
        got = model.run(inputs)
        for name, wanted in by_onnxruntime(file, inputs).items():
            np.testing.assert_allclose(got[name], wanted, 1e-4, atol, strict=True)
    return model
