"""What is known after a job in which a PC stood in for the Adreno GPU."""

from prebuilt.errors import PrebuiltError
from prebuilt.jobs.job import Job
from prebuilt.jobs.tasks import adreno
from prebuilt.records.built import Built, RanOn
from prebuilt.storage import files

ON_A_DEVICE = "build it on a device: scons --prebuilt-on=ssh://comma@DEVICE"


def checked(built: Built, job: Job) -> Built:
    """Says where the kernels ran. Refuses outputs with a kernel that has no machine code."""
    if not job.environment.stand_in:
        return built
    from prebuilt.workstation.adreno import placeholders

    for name in job.declaration.outputs:
        with files.open_joined(job.stage.out / name) as file:
            if new := sorted(placeholders.names_in(file)):
                raise PrebuiltError(
                    f"{name} has new kernels, which only Qualcomm's compiler can make: {', '.join(new)}", ON_A_DEVICE
                )
    return with_place(built, job)


def with_place(built: Built, job: Job) -> Built:
    """With where the job's kernels ran."""
    if not job.environment.stand_in:
        return built._replace(ran_on=RanOn.TARGET)
    ran_on, twins = adreno.summary(adreno.noted(job.stage.path))
    return built._replace(ran_on=ran_on, twins=twins)
