"""When a request is too large: what can be left out of it, and what fills it."""

from __future__ import annotations

from collections import Counter

from ferrule.agent._conversation import Conversation
from ferrule.agent._provider import Request
from ferrule.agent._tokens import estimate_tokens, tokens_by_server
from ferrule.agent._toolset import Toolset

#: A shorter result takes little more room than the note that would stand for it.
_SHORT = 200
_SHORTEST_CUT = 1000
_TOO_LARGE = "the request was too large for the model"
#: What the APIs count for a large image.
_IMAGE_TOKENS = 1500
_NAMED = 3


def trim(conversation: Conversation) -> str | None:
    """Make the next request smaller, and say how. None if there is nothing left to take out.

    No endpoint says beforehand what fits, and halving takes few refusals to find out.
    """
    messages = conversation.messages
    latest = {message["role"]: position for position, message in enumerate(messages)}
    results = {n for n in conversation.still_sent("content", "tool") if len(messages[n]["content"]) > _SHORT}
    images = set(conversation.still_sent("images")) - {latest.get("user")}
    # What the model has not seen yet is what it is waiting for.
    seen = {n for n in results | images if n < latest.get("assistant", 0)}
    if not seen and (long := [n for n in results if len(messages[n]["content"]) > _SHORTEST_CUT]):
        max_chars = max(len(messages[n]["content"]) for n in long) // 2
        for position in long:
            if len(messages[position]["content"]) > max_chars:
                conversation.shorten(position, max_chars)
        return f"{_TOO_LARGE}, so the latest results were cut to {max_chars:,} characters each, and the rest left out"
    if not (positions := sorted(seen or results | images)):
        return None
    oldest = set(positions[: len(positions) // 2 or 1])
    conversation.leave_out("content", results & oldest)
    conversation.leave_out("images", images & oldest)
    counts = {"result": len(results & oldest), "image": sum(len(messages[n]["images"]) for n in images & oldest)}
    left_out = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    which = "the oldest results and images" if seen else "results or images that it has not seen"
    return f"{_TOO_LARGE}, so {which} were left out: {left_out}"


def what_fills(request: Request, offered: Toolset, *, trims: bool) -> str:
    """Its parts by estimated size, and what to do about the largest."""
    results: Counter[str] = Counter()
    said = images = image_bytes = 0
    for message in request.messages:
        if message["role"] == "tool":
            results[message["name"]] += estimate_tokens(message["content"])
        else:
            said += estimate_tokens([message["content"], message.get("tool_calls")])
        images += len(message.get("images", ()))
        image_bytes += sum(len(image.get("data", "")) for image in message.get("images", ()))
    servers = Counter(tokens_by_server(offered.tools) if request.tools is offered else {})
    drop = "start a new conversation" if trims else "pass --trim to leave out the oldest"
    parts = (
        (servers.total(), f"tool definitions{_largest(servers)}", "offer fewer tools, or pass --tool-search always"),
        (results.total(), f"results{_largest(results)}", f"{drop}, or lower max_result_chars"),
        (images * _IMAGE_TOKENS, f"images ({images}, {image_bytes / 2**20:.1f} MiB)", f"{drop}, or send smaller ones"),
        (estimate_tokens(request.instructions), "instructions", "shorten the instructions"),
        (said, "prompts and replies", "start a new conversation (/new in chat), or shorten the prompt"),
    )
    ranked = sorted((part for part in parts if part[0]), reverse=True)
    sizes = ", ".join(f"{tokens:,} tokens of {what}" for tokens, what, _ in ranked)
    return f"the request has about {sizes}; {ranked[0][2]}"


def _largest(tokens: Counter[str]) -> str:
    return f" ({', '.join(f'{name} {count:,}' for name, count in tokens.most_common(_NAMED))})"
