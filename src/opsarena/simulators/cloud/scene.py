"""A fleet, for its picture."""

from opsarena.envs.compiled import Record
from opsarena.simulators.cloud.state import EMPTY
from opsarena.simulators.cloud.text import NAMES, SIZES
from opsarena.types import Scene

STATUSES = ("empty", "running", "stopped", "deleted")
KINDS = ("vm", "database", "storage")
FINDINGS = ("open port", "unpatched", "unencrypted")


def scene_of(fleet: Record) -> Scene:
    resources = zip(NAMES, fleet["resources"], strict=True)
    return {
        "saved": float(fleet["saved"]),
        "downtime": float(fleet["downtime"]),
        "resources": [_resource(name, resource) for name, resource in resources if resource["status"] != EMPTY],
    }


def _resource(name: str, resource: Record) -> Scene:
    size = int(resource["size"])
    return {
        "name": name,
        "status": STATUSES[resource["status"]],
        "kind": KINDS[resource["kind"]],
        "size": SIZES[size - 1],
        "load": float(resource["load"]) / 2 ** (size - 1),
        "roles": [role for role in ("critical", "dependents", "batch") if resource[role]],
        "findings": [finding for finding, found in zip(FINDINGS, resource["findings"], strict=True) if found],
    }
