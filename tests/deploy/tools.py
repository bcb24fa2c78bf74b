"""Helm and Docker Compose from conda-forge. `python -m tests.deploy.tools` installs them."""

import asyncio
import sys
from pathlib import Path

PREFIX = Path(sys.prefix, "deploy-tools")
PACKAGES = ["kubernetes-helm 4.*", "docker-compose 5.*"]


def tool(name):
    path = PREFIX / "bin" / name
    assert path.exists(), f"{path} is missing: run `make test` or `python -m tests.deploy.tools`"
    return path


async def install():
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=machine)
    await rattler.install(records, PREFIX, show_progress=False, execute_link_scripts=False)


if __name__ == "__main__":
    asyncio.run(install())
