"""`python -m medgen`, which is also how `accelerate launch -m medgen` starts the command line."""

from medgen.cli.main import main

if __name__ == "__main__":
    main()
