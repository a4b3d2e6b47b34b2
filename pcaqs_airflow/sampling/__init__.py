"""The method over whole tables, in three reads: profile, stratify, select."""
