"""Gets onnxruntime's outputs for a job: locally or, since a device lacks it, from the machine that sent it."""

import importlib.util
from pathlib import Path

from prebuilt.jobs.child import ChildFailed
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks import Request, Result, Task
from prebuilt.jobs.tasks.compiling import ANSWER, QUESTIONS, Question
from prebuilt.records import recipe
from prebuilt.records.built import Built


def are_available(job: Job) -> bool:
    return bool(job.invocation.ask_sender or importlib.util.find_spec("onnxruntime"))


def say_if_absent(job: Job, built: Built) -> None:
    runs_a_model = bool(built.models or built.input_types)
    if runs_a_model and job.package and not are_available(job):
        job.console.say(
            f"{job.name}: not compared with onnxruntime, which is not installed; "
            "install it on your PC, which then also checks the builds that it sends to a device"
        )


def task(job: Job, what: str, using: Task[Request, Result], request: Request) -> Result:
    """Run a task that uses onnxruntime. A remote job runs it twice: to write its questions, then to use the answers."""
    if job.invocation.ask_sender:
        (folder := job.stage.path / QUESTIONS).mkdir(exist_ok=True)
        job.helper.task(what, using, request)
        for question in list(folder.glob("*.question")):
            job.invocation.ask_sender(question, question.with_suffix(".answer"))
            question.unlink()
    return job.helper.task(what, using, request)


def answer(job: Job, question: Path) -> Path:
    """Answer a remote job's question with our onnxruntime. The file is empty if that fails."""
    (reply := question.with_suffix(".answer")).write_bytes(b"")
    sources = {digest: Path(job.declaration.path(name)) for name, digest in recipe.inputs(job.recipe).items()}
    try:
        job.helper.task("running onnxruntime here", ANSWER, Question(question, reply, sources))
    except ChildFailed as crash:  # a crash of onnxruntime says nothing about the pickle
        reply.write_bytes(b"")
        job.console.say(f"{job.name}: not compared with onnxruntime: {crash.cause}")
    return reply
