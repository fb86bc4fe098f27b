"""Loading: locate a checkpoint's files, load them into `Components`, and pass those to the family's adapter."""
