"""Runs this agent with a scripted model, and prints what each kind of tool returned."""

import asyncio
from pathlib import Path

import ferrule


def invoice(cents: int, payee: str = "the poet") -> str:
    """Write an invoice."""
    return f"Pay {payee} ${cents / 100:.2f}"


async def main() -> None:
    agent = Path(__file__).parent
    async with ferrule.connect(agent, tools=[invoice], provider="fake", approve=ferrule.approve_all) as session:
        answer = await session.run("Commission a line about a river, at 6 cents a word.")
        kinds = {tool.name: tool.kind for tool in session.tools}
    for message in answer.messages:
        if message["role"] == "tool":
            print(f"{kinds[message['name']]:9}{message['name']:13}{message['content']}")


asyncio.run(main())
