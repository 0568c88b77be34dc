"""`python -m offload_disk`, which is how `torchrun -m` and `accelerate launch -m` start the command."""

from offload_disk.cli import main

if __name__ == "__main__":
    main()
