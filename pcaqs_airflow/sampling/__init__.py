"""The method over whole tables, in three reads: survey, stratify, select."""
