"""torchrun, with ranks that fork from a launcher that has done their imports. That saves each 5 seconds."""

import sys

from tests.warm import warm_up

if __name__ == "__main__":
    warm_up()
    from torch.distributed.run import main

    main(["--start-method=fork", "--run-path", *sys.argv[1:]])
