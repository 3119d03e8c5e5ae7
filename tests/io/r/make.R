# Generates the files in this directory: Rscript make.R (base R only; last run with R 4).
# The Bioconductor objects are mocks, with the slots in which the real classes store their data.
betas <- matrix((1:12) / 16, 4, dimnames = list(sprintf("cg%08d", 1:4), c("007", "b", "c")))
betas[2, 3] <- NA
sheet <- data.frame(
  id = colnames(betas), age = c(41L, NA, 63L), sex = factor(c("M", NA, "F"), c("M", "F")),
  case = c(TRUE, FALSE, NA), day = as.Date(c("2024-02-01", NA, "2024-02-03")), note = c("é", NA, "x")
)
saveRDS(betas, "matrix.rds", compress = "xz")
saveRDS(data.frame(probe = rownames(betas), chr = 1:4, betas, check.names = FALSE, row.names = NULL), "frame.rds")
saveRDS(t(betas), "transposed.rds", version = 2)
helper <- function(x) x + 1
design <- y ~ age
save(betas, sheet, helper, design, file = "workspace.RData")

setClass("DFrame", representation(rownames = "ANY", nrows = "integer", listData = "list"))
setClass("SimpleList", representation(listData = "list"))
setClass("IRanges", representation(NAMES = "character"))
setClass("GRanges", representation(ranges = "IRanges"))
setClass("Experiment", representation(rowRanges = "GRanges", colData = "DFrame", assays = "ANY"))
setClass("Assays", representation(data = "SimpleList"))
build_experiment <- function(...) new("Experiment",
  rowRanges = new("GRanges", ranges = new("IRanges", NAMES = rownames(betas))),
  colData = new("DFrame", rownames = colnames(betas), nrows = 3L, listData = as.list(sheet[-1])),
  assays = new("Assays", data = new("SimpleList", listData = list(...)))
)
saveRDS(build_experiment(CN = unname(betas) + 10, Beta = unname(betas)), "experiment.rds")
saveRDS(build_experiment(Meth = unname(betas) * 1e4, Unmeth = unname(betas) * 1e4), "signals.rds")

# ALTREP and classed columns. compact.csv has the text that R prints for each.
numbers <- c(1, NA, 0.1 + 0.2, 1e5, 123456, -2)
long <- c(200144450018, NA, -1, 0, 1, 2)
encode_integer64 <- function(x) {  # bit64's layout: two halves, of which NA has only the top bit set
  low <- ifelse(is.na(x), 0, x %% 2^32)
  halves <- rbind(ifelse(low < 2^31, low, low - 2^32), ifelse(is.na(x), NA, x %/% 2^32))
  readBin(writeBin(as.integer(halves), raw(), endian = "little"), "double", length(x), endian = "little")
}
compact <- data.frame(id = letters[1:6], falling = 6:1, rising = 3:8)
compact$from_reals <- as.character(numbers)
compact$from_integers <- as.character(c(1L, NA, 100000L, 0L, 123456L, -2L))
compact$barcode <- structure(encode_integer64(long), class = "integer64")
compact$taken <- as.POSIXct("2024-07-01 00:30", tz = "Europe/Berlin") + c(0, NA, 1:4) * 86400
saveRDS(compact, "compact.rds")
compact$barcode <- format(long, scientific = FALSE, trim = TRUE)
write.csv(compact, "compact.csv", row.names = FALSE)

twice <- data.frame(probe = rownames(betas), betas, row.names = NULL)
names(twice) <- c("probe", "a", "b", "a")
unnamed <- betas
rownames(unnamed) <- NULL
call <- quote(lm(y ~ age, data = sheet))
save(betas, twice, unnamed, call, file = "invalid_objects.Robj", compress = "bzip2")
