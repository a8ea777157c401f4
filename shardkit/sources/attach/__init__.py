"""--attach: fields that are added to a source, or replace its own."""
