"""The least that a FastAPI server can do for `POST /generate`: parse the body, encode `n` PNG files, and respond.

It has no validation, metadata, limit, log or metric, and runs on the same uvicorn, uvloop and httptools as sigmaserve.
"""

import io
import sys
from base64 import b64encode

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from PIL import Image

from benchmarks.free_network import make_images

app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})


@app.post("/generate")
async def generate_images(request: Request) -> JSONResponse:
    fields, images = await request.json(), []
    pixels = make_images(fields.get("width", 32))
    for seed in range(fields["seed"], fields["seed"] + fields["n"]):
        Image.fromarray(pixels[seed % len(pixels)]).save(file := io.BytesIO(), "png", compress_level=1)
        images.append({"b64": b64encode(file.getvalue()).decode(), "seed": seed})
    return JSONResponse({"images": images})


if __name__ == "__main__":
    options = {"access_log": False, "server_header": False, "proxy_headers": False, "ws": "none", "lifespan": "off"}
    uvicorn.run(app, port=int(sys.argv[1]), loop="uvloop", http="httptools", **options)
