"""One way to run a call (`execute`), one to assess it (`assess`), and one `Outcome`."""
