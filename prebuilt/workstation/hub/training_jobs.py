"""Downloads from S3 and SageMaker, through the botocore that the AI Hub SDK brings."""

import os
import shutil
from pathlib import Path

from prebuilt.errors import PrebuiltError, missing_extra
from prebuilt.workstation.hub.tasks import Download


def download(request: Download) -> Path:
    url, job, folder = request
    try:
        import botocore.exceptions
        import botocore.session
    except ImportError:
        raise missing_extra("S3 or SageMaker", "botocore", "aihub") from None
    session = botocore.session.get_session()
    try:
        if job:
            described = session.create_client("sagemaker").describe_training_job(TrainingJobName=job)
            if described["TrainingJobStatus"] != "Completed":
                raise PrebuiltError(
                    f"the training job {job} is {described['TrainingJobStatus']}", "name a completed one"
                )
            url = described["ModelArtifacts"]["S3ModelArtifacts"]
        bucket, _, key = str(url).removeprefix("s3://").partition("/")
        path = folder / (os.path.basename(key) or "model.tar.gz")
        with open(path, "wb") as file:
            shutil.copyfileobj(session.create_client("s3").get_object(Bucket=bucket, Key=key)["Body"], file)
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise PrebuiltError(f"{url or job}: {error}", "check the name, and the AWS credentials and region") from None
    return path
