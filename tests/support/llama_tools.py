"""The scripted llama.cpp's device list and memory estimates. It imports little, to start fast."""

import os
import sys

WEIGHTS_MIB = 500
TOKENS_PER_MIB = 8
COMPUTE_MIB = 100


def list_devices(path):
    """A line may end in `# UUID`. Then CUDA_VISIBLE_DEVICES picks and renumbers it."""
    with open(path) as file:  # noqa: PTH123
        entries = [line.rstrip("\n").partition(" # ")[::2] for line in file]
    by_uuid = {uuid: line.partition(":")[2] for line, uuid in entries if uuid}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(by_uuid)).split(",")
    print("Available devices:")
    for number, rest in enumerate(by_uuid[uuid] for uuid in visible if uuid in by_uuid):
        print(f"  CUDA{number}:{rest}")
    print(*(line for line, uuid in entries if not uuid), sep="\n")


def estimate(arguments):
    flags = dict(zip(arguments, [*arguments[1:], None], strict=True))
    with open(flags["--model"], "rb") as model:  # noqa: PTH123
        if b"novel" in model.read(200):
            sys.exit("0.00.032.866 E llama_model_load: error loading model: "
                     "unknown model architecture: 'novel'")  # fmt: skip
    context = int(flags["--ctx-size"]) // TOKENS_PER_MIB
    if flags["--device"] == "none":
        print("Host", WEIGHTS_MIB, context, COMPUTE_MIB)
        return
    devices = flags["--device"].split(",")
    in_ram = WEIGHTS_MIB * 4 // 5 if "--cpu-moe" in flags else 0
    for device in devices:
        print(device, (WEIGHTS_MIB - in_ram) // len(devices), context // len(devices), COMPUTE_MIB)
    print("Host", in_ram, 0, 0)


if __name__ == "__main__":
    if sys.argv[1] == "list":
        list_devices(sys.argv[2])
    else:
        estimate(sys.argv[2:])
