"""A real MCP server of the official SDK. `python mcp_server.py [TRANSPORT PORT]` serves it, by default over stdio."""

import asyncio
import io
import os
import sys
import time
from enum import Enum

from PIL import Image as Pillow
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Image
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:  # The SDK before version 2.
    from mcp.server.fastmcp import FastMCP as Server
    from mcp.server.fastmcp import Image

server = Server("yard", log_level="ERROR")


class Shelf(Enum):
    UPPER = "upper"
    LOWER = "lower"


class Crate(BaseModel):
    title: str
    shelf: Shelf


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def store(crate: Crate) -> list[str]:
    return [crate.title, crate.shelf.name]


@server.tool()
def photograph():
    Pillow.new("RGB", (8, 8), "green").save(file := io.BytesIO(), "PNG")
    return ["The yard.", Image(data=file.getvalue(), format="png")]


@server.tool()
def variable(key: str) -> str:
    return str(os.getpid()) if key == "pid" else os.environ.get(key, "unset")


@server.tool()
async def misbehave(how: str, seconds: float = 60) -> str:
    if how == "exit":
        print("Out of crates.", file=sys.stderr, flush=True)
        os._exit(1)
    if how == "raise":
        raise ValueError("No such crate.")
    await asyncio.sleep(seconds) if how == "wait" else time.sleep(seconds)
    return "Done."


if __name__ == "__main__":
    if len(sys.argv) == 1:
        server.run()
    else:
        import uvicorn

        app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
