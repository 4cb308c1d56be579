"""Chooses, downloads and remembers the build of llama.cpp that suits this machine.

`selector` holds a box's build. It has `search` try the `candidates`, which `download` and `conda`
install. A build's *channel* is where it comes from, and its *variant* is its GPU backend.
`whisper` does the same for whisper.cpp, which has far fewer builds.
"""
