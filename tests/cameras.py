"""Cameras and videos for the tests. The cameras listen on loopback."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
from support import frame


def write_clip(path, frames=20, rate=12):
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, rate, (320, 240))
    for seed in range(frames):
        writer.write(cv2.resize(frame(seed % 20), (320, 240)))
    writer.release()
    return path


@contextlib.contextmanager
def http_camera(*connections):
    """The URL of an MJPEG camera. Each connection gives a number of frames and then drops or stalls."""
    picture = cv2.imencode(".jpg", frame()[:160, :160])[1].tobytes()
    plans, closing = list(connections), threading.Event()

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            if not plans:
                self.send_error(503)
                return
            frames, ending = plans.pop(0)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(picture)
            with contextlib.suppress(OSError):
                for _ in range(frames):
                    self.wfile.write(header + picture + b"\r\n")
                    time.sleep(0.01)
            if ending == "stalls":
                closing.wait(60)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://me:secret@127.0.0.1:{server.server_port}/cam"
        finally:
            closing.set()
            server.shutdown()
