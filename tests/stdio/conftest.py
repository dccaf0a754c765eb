import pytest

import ferrule
from support import config, puppet


@pytest.fixture
async def start():
    """Opens sessions on one puppet, named `p`, and closes them after the test."""
    sessions = []

    async def start(*flags, keys=None, **options):
        sessions.append(await ferrule.connect(config(p=puppet(*flags, **keys or {})), **options))
        return sessions[-1]

    yield start
    for session in sessions:
        await session.close()


@pytest.fixture
async def session(start):
    return await start()


@pytest.fixture
def about():
    async def about(session):
        return (await session.call("p__about")).structured

    return about
