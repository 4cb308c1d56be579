"""Turns an MCP tool's result into text and images, within the limits."""

import json

from mcp import types

from tokenroom_gateway.agents.tools import ToolOutput
from tokenroom_gateway.left_out import placeholder
from tokenroom_protocol.limits import Limits


def output_of(result: types.CallToolResult, limits: Limits) -> ToolOutput:
    texts, images, room = list[str](), list[str](), limits.tool_image_bytes
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                texts.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                texts.append(text)
            case types.ImageContent(data=data) if len(data) * 3 // 4 <= room:
                room -= len(data) * 3 // 4
                images.append(f"data:image/png;base64,{data}")  # a box goes by the content
            case types.ImageContent():
                texts.append("[Image left out: it is too large (limit tool_image_bytes)]")
            case types.ResourceLink():
                texts.append(f"[Link to {block.name}: {block.uri}]")
            case _:
                texts.append(placeholder("Audio" if block.type == "audio" else "File"))
    if not result.content and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    # One character more than the limit tells `cut` that some are missing.
    text = "\n".join(texts)[: limits.tool_result_chars + 1]
    if result.is_error:
        return ToolOutput.error(text or "The tool failed, and gave no reason.")
    return ToolOutput(text or ("" if images else "(no output)"), tuple(images))
