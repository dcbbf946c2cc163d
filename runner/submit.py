"""The script for Ray's launcher, which copies this file alone to the head and runs it there.

ray submit cluster.yaml runner/submit.py configs/STUDY.yaml [KEY=VALUE ...]
ray submit cluster.yaml runner/submit.py serve inputs/public.key inputs/OWNER.rows ...
"""

import os

from fairveil.runner.environment import configure_process

if __name__ == "__main__":
    os.environ.setdefault("RAY_ADDRESS", "auto")
    configure_process()

    from fairveil.runner.cli.submitted import main

    main()
