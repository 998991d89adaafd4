"""`python -m nnjax`, which also works from a checkout that is not installed."""

from nnjax.cli import main

if __name__ == "__main__":
    main()
