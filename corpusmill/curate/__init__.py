"""Make a source from another: clean it, pass it through a script, or keep its best documents."""
