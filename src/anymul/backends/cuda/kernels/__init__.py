"""One folder for each kernel: its configs and launches (`host`), its GPU code (`device`) and its `costs`."""
