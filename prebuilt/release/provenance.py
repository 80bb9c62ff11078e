"""An in-toto statement with SLSA provenance v1. It holds no time or host, so equal inputs give equal bytes."""

from prebuilt.records import recipe
from prebuilt.records.record import Record
from prebuilt.storage import documents, typed
from prebuilt.storage.documents import Json
from prebuilt.version import VERSION


def _resources(named: dict[str, str]) -> list[Json]:
    return [{"name": name, "digest": {"sha256": digest}} for name, digest in sorted(named.items())]


def statement(shipped: dict[str, str], records: dict[str, Record]) -> Json:
    dependencies: dict[str, str] = {}
    parameters = {}
    for label, record in records.items():
        dependencies |= recipe.inputs(record.recipe)
        if tinygrad := record.recipe.get("tinygrad"):
            dependencies[f"tinygrad of {label}"] = documents.digest(tinygrad["files"])
        settings = {part: value for part, value in record.recipe.items() if part not in ("inputs", "tinygrad")}
        parameters[label] = {"key": record.key, **settings}
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": _resources(shipped),
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "urn:scons-prebuilt:release:v1",
                "externalParameters": {"records": parameters},
                "internalParameters": {
                    "built": {label: typed.to_json(record.built) for label, record in records.items()}
                },
                "resolvedDependencies": _resources(dependencies),
            },
            "runDetails": {"builder": {"id": "urn:scons-prebuilt", "version": {"scons-prebuilt": VERSION}}},
        },
    }
