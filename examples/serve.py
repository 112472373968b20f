"""Serve a saved model over HTTP with Flask: python examples/serve.py net.ansor

GET /signature describes the model. POST /run takes the inputs as an .npz file, and answers with the
outputs as one. It listens on loopback only, and has no authentication.
"""

import argparse
import io
import queue
import zipfile
from dataclasses import asdict

import flask
import numpy as np
import torch

import ansorlite as al

MOST_BYTES = 256 << 20


def read_arrays(body: bytes) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                flask.abort(413)
        return dict(np.load(io.BytesIO(body), allow_pickle=False))
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise al.Error(f"the body must be an .npz file: {error}") from error


def create_app(model: al.Model, sessions: int = 4) -> flask.Flask:
    """That many requests run side by side, each on its own stream. They share the weights."""
    app, idle = flask.Flask(__name__), queue.SimpleQueue()
    app.config["MAX_CONTENT_LENGTH"] = MOST_BYTES
    for _ in range(sessions):
        idle.put((model.session(), torch.cuda.Stream() if torch.cuda.is_available() else None))

    @app.get("/signature")
    def signature():
        return asdict(model.signature)

    @app.post("/run")
    def run():
        inputs, (session, stream) = read_arrays(flask.request.get_data()), idle.get()
        try:
            with torch.cuda.stream(stream):
                session.reset()  # No request may see another's state.
                outputs = session.run(inputs)
        finally:
            idle.put((session, stream))
        np.savez(body := io.BytesIO(), **outputs)
        return flask.Response(body.getvalue(), mimetype="application/octet-stream")

    @app.errorhandler(al.Error)
    def refuse(error):
        return {"error": str(error)}, 400

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    create_app(al.load(options.model)).run("127.0.0.1", options.port)
