"""`python -m phylo_ppl` is the `phylo-ppl` command."""

if __name__ == "__main__":
    from phylo_ppl.cli import main

    raise SystemExit(main())
