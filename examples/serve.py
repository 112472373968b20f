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
        with np.lib.npyio.NpzFile(io.BytesIO(body), allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) <= MOST_BYTES:
                return dict(archive)
    except Exception as error:  # A damaged archive or header fails in many ways.
        raise al.Error(f"the body must be an .npz file: {error}") from error
    flask.abort(413)


def write_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    """`np.savez` takes names as keywords, which not all can be."""
    with zipfile.ZipFile(body := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return body.getvalue()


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
        return flask.Response(write_arrays(outputs), mimetype="application/octet-stream")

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
