"""`python -m gradward` is the `gradward` command."""

from gradward._cli import main

if __name__ == "__main__":
    main()
